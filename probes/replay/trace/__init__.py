"""Recording what each statement computes, and following a stored value back to where it first differs."""
