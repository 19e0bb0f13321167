"""vLLM's options that are no setting here, and what becomes of each. Data only."""

from typing import NamedTuple


class Absent(NamedTuple):
    """Something that Shardwell lacks. Switched off, or at a ``harmless`` value, it is accepted."""

    advice: str
    harmless: tuple[str, ...] = ()


def _each(groups: dict[str, str]) -> dict[str, str]:
    return {name: text for text, names in groups.items() for name in names.split()}


#: To a setting, or to a key within one.
RENAMED: dict[str, tuple[str, ...]] = {
    "data_parallel_size": ("replicas",),
    "ngram_prompt_lookup_max": ("speculative_config", "prompt_lookup_max"),
    "ngram_prompt_lookup_min": ("speculative_config", "prompt_lookup_min"),
    "num_speculative_tokens": ("speculative_config", "num_speculative_tokens"),
    "override_pooler_config": ("pooler_config",),
    "rope_theta": ("hf_overrides", "rope_theta"),
    "speculative_model": ("speculative_config", "model"),
}

#: The values of ``task``, each with the setting that has replaced it.
TASKS = {
    "auto": {},
    "generate": {"runner": "generate"},
    "embed": {"convert": "embed"},
    "embedding": {"convert": "embed"},
    "classify": {"convert": "classify"},
    "reward": {"runner": "pooling"},
    "score": {"runner": "pooling"},
}

#: Names that keys of ``pooler_config`` have in some releases.
POOLER_KEYS = {"seq_pooling_type": "pooling_type"} | dict.fromkeys(
    ("activation", "normalize", "softmax"), "use_activation"
)

#: Switches that mean the opposite of one of ours.
OPPOSITES = {
    "disable_log_requests": "enable_log_requests",
    "disable_uvicorn_access_log": "enable_log_requests",
}

#: Accepted with any value, for this reason.
UNNEEDED = _each(
    {
        "always on": """
            async_scheduling enable_auto_tool_choice enable_chunked_prefill enable_lora
            enable_prompt_tokens_details enable_reasoning enable_request_id_headers
            enable_server_load_tracking language_model_only scheduling_policy skip_mm_profiling
        """,
        "Shardwell always runs on Ray": """
            data_parallel_backend data_parallel_size_local distributed_executor_backend
            engine_use_ray worker_use_ray
        """,
        "adapters may have any rank and number": """
            fully_sharded_loras lora_dtype max_cpu_loras max_lora_rank max_loras
        """,
        "each replica splits its experts over tensor_parallel_size ranks": """
            all2all_backend enable_eplb enable_expert_parallel eplb_config
        """,
        "allowed_origins alone decides CORS": "allow_credentials allowed_headers allowed_methods",
        "preempted requests come back from the host store": "preemption_mode swap_space",
        "structured output always uses llguidance": """
            guided_decoding_backend structured_outputs_config
        """,
        "the log has a line for each request, and no text": """
            collect_detailed_traces disable_log_stats max_log_len use_tqdm_on_load uvicorn_log_level
        """,
        "the checkpoint's transformers files are read": """
            chat_template_content_format config_format model_impl tokenizer_mode
        """,
        "it tunes vLLM's internals": """
            api_server_count attention_backend attention_config block_size calculate_kv_scales
            compilation_config cuda_graph_sizes cudagraph_capture_sizes disable_async_output_proc
            disable_cascade_attn disable_custom_all_reduce disable_fastapi_docs
            disable_frontend_multiprocessing disable_hybrid_kv_cache_manager
            disable_mm_preprocessor_cache enable_dbo
            enable_flashinfer_autotune gdn_prefill_backend long_prefill_token_threshold
            mamba_cache_dtype mamba_cache_mode mamba_ssm_cache_dtype max_context_len_to_capture
            max_cudagraph_capture_size max_long_partial_prefills max_num_partial_prefills
            max_parallel_loading_workers max_seq_len_to_capture model_loader_extra_config
            moe_backend multi_step_stream_outputs num_scheduler_steps optimization_level
            performance_mode prefix_caching_hash_algo safetensors_load_strategy
            scheduler_delay_factor stream_interval tokenizer_pool_size use_v2_block_manager
        """,
    }
)

#: Values of our own settings that choose one of vLLM's loaders or kernels.
DETECTED = {
    "load_format": ("fastsafetensors", "hf", "instanttensor", "mistral", "pt", "runai_streamer"),
    "quantization": ("marlin", "moe_wna16"),
}

_TEXT_ONLY = "Only text is served. Remove it to serve the model's text part."
_SPLIT = "Multiply tensor_parallel_size by it instead: ranks may span hosts, in any number."

ABSENT = {
    "code_revision": Absent("A tokenizer's code comes from `revision`. Set that instead."),
    "cpu_offload_gb": Absent("Weights stay on the GPUs. Use more, or `quantization: int8`."),
    "decode_context_parallel_size": Absent(
        "The KV cache is split by head only. Remove it.", ("1",)
    ),
    "disable_sliding_window": Absent("Remove it, and set max_model_len to the window instead."),
    "download_dir": Absent("Set the variable HF_HUB_CACHE to that folder instead."),
    "enable_force_include_usage": Absent("Send `stream_options.include_usage` in the request."),
    "enable_log_outputs": Absent("Prompts and answers are never logged. Remove it."),
    "enable_per_request_metrics": Absent("Read each request's times from the log instead."),
    "enable_prompt_embeds": Absent("Prompts are text or token ids. Remove it."),
    "enable_sleep_mode": Absent("Free the GPUs with `shardwell stop` instead."),
    "hf_config_path": Absent("Put the differences in hf_overrides instead."),
    "hf_token": Absent("Set the variable HF_TOKEN, or run `hf auth login`.", ("true",)),
    "limit_mm_per_prompt": Absent(_TEXT_ONLY),
    "logprobs_mode": Absent("Logprobs are always the model's own. Remove it.", ("raw_logprobs",)),
    "max_logprobs": Absent(
        "A request may ask for up to 20. Remove it.", tuple(map(str, range(1, 21)))
    ),
    "nnodes": Absent("Start Ray with `shardwell cluster up`, and deploy once on it.", ("1",)),
    "num_gpu_blocks_override": Absent("Set kv_cache_memory_bytes instead."),
    "pipeline_parallel_size": Absent(_SPLIT, ("1",)),
    "prefill_context_parallel_size": Absent(_SPLIT, ("1",)),
    "response_role": Absent("The role is always assistant. Remove it.", ("assistant",)),
    "return_tokens_as_token_ids": Absent("Send the field of that name in the request instead."),
    "skip_tokenizer_init": Absent("Remove it. Prompts may be token ids all the same."),
    "task": Absent(f"The tasks here are {', '.join(TASKS)}."),
    "tensorizer_uri": Absent("Give `model` a checkpoint in the transformers layout instead."),
    "tokenizer_revision": Absent("Set `revision`, or `tokenizer` to a folder.", ("main",)),
} | {
    name: Absent(advice)
    for name, advice in _each(
        {
            _TEXT_ONLY: """
                allowed_local_media_path allowed_media_domains media_io_kwargs mm_encoder_tp_mode
                mm_processor_cache_gb mm_processor_cache_type mm_processor_kwargs
            """,
            "One command starts every rank and replica, on a Ray cluster. Remove it.": """
                data_parallel_address data_parallel_rank data_parallel_rpc_port
                data_parallel_start_rank headless master_addr master_port node_rank
            """,
            "The KV cache stays on its GPUs. Remove it.": """
                kv_events_config kv_offloading_backend kv_offloading_size kv_transfer_config
            """,
            "The gateway speaks plain HTTP on a port. Put a reverse proxy in front of it.": """
                enable_ssl_refresh middleware root_path ssl_ca_certs ssl_cert_reqs ssl_certfile
                ssl_keyfile uds
            """,
            "There are no plug-ins. Remove it; parsers are detected from the chat template.": """
                reasoning_parser_plugin tool_parser_plugin
            """,
            "There are no plug-ins. Use logit_bias, bad_words or structured output.": """
                logits_processor_pattern logits_processors
            """,
            "Workers cannot be extended or given new weights. Deploy a checkpoint or adapter.": """
                weight_transfer_config worker_cls worker_extension_cls
            """,
            "The server runs no tools. Have the client run them.": "tool_server",
        }
    ).items()
}

#: Switches whose names do not begin with a word such as ``enable``.
SWITCHES = frozenset(
    {
        *("allow_credentials", "async_scheduling", "calculate_kv_scales", "engine_use_ray"),
        *("fully_sharded_loras", "headless", "language_model_only", "multi_step_stream_outputs"),
        *("return_tokens_as_token_ids", "worker_use_ray"),
    }
)

#: Those that take several words after one flag.
LISTS = frozenset(
    {
        *("allowed_headers", "allowed_media_domains", "allowed_methods", "collect_detailed_traces"),
        *("cuda_graph_sizes", "cudagraph_capture_sizes", "logits_processors", "middleware"),
    }
)

OPTIONS = frozenset({*RENAMED, *OPPOSITES, *UNNEEDED, *ABSENT})

#: Methods of ``speculative_config`` that are not supported.
OTHER_DRAFTERS = ("eagle", "eagle3", "medusa", "mlp_speculator", "suffix", "dflash", "dspark")
#: Keys of that block which only tune how vLLM runs its drafts.
UNNEEDED_FOR_DRAFTS = frozenset(
    (
        *("draft_tensor_parallel_size", "max_model_len", "enforce_eager", "draft_sample_method"),
        *("attention_backend", "moe_backend", "disable_padded_drafter_batch"),
        *("disable_by_batch_size", "num_speculative_tokens_per_batch_size"),
        "use_local_argmax_reduction",
    )
)
