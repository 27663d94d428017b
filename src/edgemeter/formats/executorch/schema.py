"""The numbers that a program's schema gives its types and the members of its unions."""

DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]))
DTYPES |= {11: "bool", 12: "int8", 13: "uint8", 14: "int32", 15: "bfloat16", 27: "uint16", 28: "uint32", 29: "uint64"}
NULL, INT, BOOL, DOUBLE, TENSOR, STRING, INTS, DOUBLES, BOOLS, TENSORS, OPTIONAL_TENSORS = range(1, 12)
KERNEL_CALL, DELEGATE_CALL, FREE_CALL = 1, 2, 5
