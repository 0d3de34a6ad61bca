// saxpy.ptx is from: nvcc -ptx -arch=sm_80 saxpy.cu
__global__ void saxpy(float a, const float *x, const float *y, float *out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = a * x[i] + y[i];
}
