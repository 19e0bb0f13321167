"""The environment that a deployment carries. Apart, since starting Ray waits for this import."""

#: Variables of the caller that its remote actors need too.
FORWARDED = (
    "NCCL_",
    "TORCH_NCCL_",
    "GLOO_",
    "TRITON_",
    "HF_",
    "HUGGING_FACE_",
    "HUGGINGFACE_",
    "MODELSCOPE_",
    "SHARDWELL_CHECK_KERNELS",
)
