"""The layouts of ExecuTorch's formats, as of release 1.6. Releases only ever add fields and members at the end.

For a new release, add its fields here, and its torch to `spec.py` unless the wheel pins one. A test compares these
layouts with the wheel's.
"""

from bitwatch.probes.files.flatbuffer import Schema

_LITERALS = {
    "Null": "",
    "Int": "literal:i64",
    "Bool": "literal:bool",
    "Double": "literal:f64",
    "String": "literal:str",
    "DoubleList": "literals:[f64]",
    "BoolList": "literals:[bool]",
}

PROGRAM = Schema(
    "Program",
    {
        "Program": "version:u32 plans:[Plan] constant_buffer:[Buffer] delegate_data:[Buffer] segments:[Segment] "
        "constant_segment:Offsets mutable_segments:[Offsets] named_data:[NamedData]",
        "Buffer": "data:bytes",
        "Segment": "offset:u64 size:u64",
        "Offsets": "segment:u32 offsets:[u64]",
        "NamedData": "key:str segment:u32",
        "Plan": "name:str containers:Containers values:[EValue] inputs:[i32] outputs:[i32] chains:[Chain] "
        "operators:[Operator] delegates:[Delegate] arenas:[i64] arena_devices:[ArenaDevice]",
        "Containers": "inputs:str outputs:str",
        "ArenaDevice": "arena:i32 device_type:i8 device_index:i8",
        "EValue": "value:Value",
        "Tensor": "scalar_type:i8 storage_offset:i32 sizes:[i32] dim_order:[u8] requires_grad:bool buffer:u32 "
        "allocation:Allocation layout:i8 dynamism:i8 extra:Extra",
        "Allocation": "arena:u32 low:u32 high:u32",
        "Extra": "mutable_segment:u64 name:str location:i8 device_type:i8 device_index:i8",
        **_LITERALS,
        "IntList": "indices:[i64]",
        "TensorList": "indices:[i32]",
        "Operator": "name:str overload:str",
        "Chain": "inputs:[i32] outputs:[i32] instructions:[Step] stacktrace:[Frames]",
        "Step": "call:Instruction",
        "KernelCall": "operator:i32 args:[i32]",
        "DelegateCall": "delegate:i32 args:[i32] scratch:[Scratch]",
        "Scratch": "allocation:Allocation size:u64",
        "MoveCall": "source:i32 target:i32",
        "JumpFalseCall": "condition:i32 destination:i32",
        "FreeCall": "value:i32",
        "Frames": "frames:[Frame]",
        "Frame": "file:str line:i32 name:str context:str",
        "Delegate": "backend:str blob:BlobReference compile_specs:[CompileSpec]",
        "BlobReference": "location:i8 index:u32",
        "CompileSpec": "key:str value:bytes",
    },
    {
        "Value": "Null Int Bool Double Tensor String IntList DoubleList BoolList TensorList "
        "OptionalTensorList:TensorList",
        "Instruction": "KernelCall DelegateCall MoveCall JumpFalseCall FreeCall",
    },
)

FLAT_TENSOR = Schema(
    "FlatTensor",
    {
        "FlatTensor": "version:u32 segments:[Segment] named_data:[NamedData]",
        "Segment": "offset:u64 size:u64",
        "NamedData": "key:str segment:u32 layout:Layout",
        "Layout": "scalar_type:i8 sizes:[i32] dim_order:[u8]",
    },
)

VULKAN = Schema(
    "VkGraph",
    {
        "VkGraph": "version:str calls:[Call] values:[VkValue] inputs:[u32] outputs:[u32] constants:[VkBytes] "
        "shaders:[VkBytes] storage_type_override:u8=255 memory_layout_override:u8=255",
        "Call": "debug_handle:u32 name:str args:[i32]",
        "VkValue": "value:VkType",
        "VkTensor": "datatype:i8 dims:[u32] constant:i32 memory_object:i32 storage:u8=255 layout:u8=255 staging:i8=127",
        "VkBytes": "offset:u64 size:u64 key:str",
        **_LITERALS,
        "IntList": "literals:[i64]",
        "ValueList": "indices:[i32]",
        "SymInt": "literal:i32",
    },
    {"VkType": "Null Int Double Bool VkTensor IntList DoubleList BoolList ValueList String SymInt"},
)

# In a node, a field that ends in _id names a value. Those that start with "output" are written.
_ONE = "input_id:u32 output_id:u32 flags:u32"
_PADDING = "padding_top:u32 padding_right:u32 padding_bottom:u32 padding_left:u32"
_WEIGHTED = "input_id:u32 filter_id:u32 bias_id:u32 output_id:u32 flags:u32"

XNNPACK = Schema(
    "XNNGraph",
    {
        "XNNGraph": "version:str nodes:[XNode] values:[XValue] externals:u32 inputs:[u32] outputs:[u32] "
        "constant_buffer:[Buffer] buffer_sizes:[u32] constants:[ConstantData]",
        "Buffer": "data:bytes",
        "ConstantData": "offset:u64 size:u64 key:str",
        "XNode": "node:XNNNode debug_handle:u32 clamp:Clamp",
        "Clamp": "output_min:f32 output_max:f32",
        "XValue": "value:XNNValue",
        "Plain": "datatype:i16 rank:u32 dims:[u32] constant:u32 external_id:u32 flags:u32 id:u32 dq_datatype:i16",
        "Quantized": "tensor:Plain quantization:Quantization",
        "PerChannel": "scales:floats channel_dim:i32 scale_buffer:u32 scale_count:u32",
        "PerTensor": "scale:f32 zero_point:i32",
        "PerTokenDynamic": "nonbatch_dims:i32",
        "PerChannelGroup": "scales:floats channel_dim:i32 group_size:i32 scales_bf16:[u16] scale_buffer:u32 "
        "scale_count:u32",
        "Unary": _ONE,
        "Binary": "input1_id:u32 input2_id:u32 output_id:u32 flags:u32",
        "Linear": _WEIGHTED,
        "Conv": f"{_PADDING} kernel_height:u32 kernel_width:u32 stride_height:u32 stride_width:u32 "
        "dilation_height:u32 dilation_width:u32 group_input_channels:u32 group_output_channels:u32 groups:u32 "
        f"adjustment_height:u32 adjustment_width:u32 {_WEIGHTED}",
        "Pool": f"{_PADDING} pooling_height:u32 pooling_width:u32 stride_height:u32 stride_width:u32 "
        f"dilation_height:u32 dilation_width:u32 {_ONE}",
        "ArgMaxPool": f"{_PADDING} pooling_height:u32 pooling_width:u32 input_id:u32 output_value_id:u32 "
        "output_index_id:u32 flags:u32",
        "Transpose": f"rank:u32 perm:[u32] {_ONE}",
        "Resize": f"new_height:u32 new_width:u32 {_ONE}",
        "Pad": f"pre_paddings:[u32] post_paddings:[u32] padding_value:f32 {_ONE}",
        "Reshape": f"rank:u32 new_shape:[u32] {_ONE}",
        "Slice": f"rank:u32 offsets:[u32] sizes:[u32] {_ONE}",
        "LeakyReLU": f"negative_slope:f32 {_ONE}",
        "ELU": f"alpha:f32 {_ONE}",
        "Cat": "axis:u32 input1_id:u32 input2_id:u32 input3_id:u32 input4_id:u32 output_id:u32 flags:u32 input5_id:u32",
        "Attention": "query_id:u32 key_id:u32 value_id:u32 scale_id:u32 mask_id:u32 output_id:u32 flags:u32",
    },
    {
        "XNNValue": "Plain Quantized",
        "Quantization": "PerChannel PerTensor PerTokenDynamic PerChannelGroup",
        "XNNNode": """
            XNNAdd:Binary XNNFullyConnected:Linear XNNSoftmax:Unary XNNSigmoid:Unary XNNStaticTranspose:Transpose
            XNNClamp:Unary XNNConv2d:Conv XNNDiv:Binary XNNStaticResizeBilinear2D:Resize XNNStaticConstantPad:Pad
            XNNAvgPooling2d:Pool XNNMinimum:Binary XNNDepthwiseConv2d:Conv XNNMaxPooling2d:Pool XNNMultiply:Binary
            XNNSubtract:Binary XNNFloor:Unary XNNConvert:Unary XNNGlobalAvgPooling2d:Unary XNNStaticReshape:Reshape
            XNNArgMaxPooling2d:ArgMaxPool XNNSquareRoot:Unary XNNCeiling:Unary XNNHardswish:Unary
            XNNLeakyReLU:LeakyReLU XNNMaximum:Binary XNNNegate:Unary XNNSquare:Unary XNNELU:ELU XNNAbs:Unary
            XNNPReLU:Binary XNNConcatenate2:Cat XNNConcatenate3:Cat XNNConcatenate4:Cat XNNStaticSlice:Slice
            XNNScaledDotProductAttention:Attention XNNBatchMatrixMultiply:Binary XNNConcatenate5:Cat
            XNNConvTranspose2d:Conv XNNReciprocalSquareRoot:Unary XNNLog:Unary XNNGelu:Unary XNNTanh:Unary XNNExp:Unary
            XNNSin:Unary XNNCopy:Unary XNNCos:Unary XNNApproxGelu:Unary
        """,
    },
)

# Only as far as the timings need.
ETDUMP = Schema(
    "ETDump",
    {
        "ETDump": "version:u32 runs:[Run]",
        "Run": "name:str bundled_input:i32=-1 allocators:[Allocator] events:[Event]",
        "Allocator": "name:str",
        "Event": "profile:Profile",
        "Profile": "name:str chain:i32 instruction:i32=-1 delegate_number:i32=-1 delegate_name:str metadata:bytes "
        "start:u64 end:u64",
    },
)
