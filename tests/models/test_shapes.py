"""A model's shape, from its config.json or a server's answers. The sizes expected are the published ones."""

import json

import pytest

from prefixbench import UserError
from prefixbench.caches.block_states import enlarged_block_tokens
from prefixbench.engines.user_flags import UserFlags
from prefixbench.engines.vllm.modelling import vllm_cache
from prefixbench.models import ACCELERATOR_GGUF, CPU_MODEL, Model, default_model, is_weightless
from prefixbench.models.served_kind import kind_on_ollama, kind_on_sglang, kind_on_vllm
from prefixbench.models.shape import Kind
from prefixbench.models.weightless import RECURRENT


def config(family, layers, width, heads, kv_heads, feed_forward, vocabulary, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": feed_forward}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": family, "vocab_size": vocabulary, **sizes, **heads, **others}


def shape(tmp_path, content):
    (tmp_path / "config.json").write_text(json.dumps(content))
    return Model("m", tmp_path).shape


DELTA_NET = {"head_dim": 256, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
QWEN3_5 = config("qwen3_5_text", 32, 4096, 16, 4, 12288, 248320, **DELTA_NET)
QWEN3_5["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * 8
QWEN3_NEXT = config("qwen3_next", 48, 2048, 16, 2, 5120, 151936, **DELTA_NET, full_attention_interval=4)
QWEN3_NEXT |= {"num_experts": 512, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
GEMMA3 = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
GEMMA4 = config("gemma4_text", 60, 5376, 32, 16, 21504, 262144, head_dim=256, sliding_window=1024)
GEMMA4 |= {"global_head_dim": 512, "num_global_key_value_heads": 4}
GEMMA4["layer_types"] = (["sliding_attention"] * 5 + ["full_attention"]) * 10
GPT_OSS = config("gpt_oss", 24, 2880, 64, 8, 2880, 201088, head_dim=64, sliding_window=128, num_local_experts=32)
GPT_OSS["quantization_config"] = {"quant_method": "mxfp4"}
LFM2 = config("lfm2", 16, 2048, 32, 8, None, 65536, block_ff_dim=12288, block_auto_adjust_ff_dim=True)
LFM2 |= {"conv_L_cache": 3, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
NEMOTRON = config("nemotron_h", 52, 4096, 32, 8, 21504, 131072, mamba_num_heads=128, mamba_head_dim=64, n_groups=8)
NEMOTRON |= {"ssm_state_size": 128, "conv_kernel": 4, "hybrid_override_pattern": "M-M-M-M*-M-M-" * 4}
GRANITE = config("granitemoehybrid", 40, 2048, 32, 8, 8192, 100352, tie_word_embeddings=True, mamba_expand=2)
GRANITE |= {"mamba_d_state": 128, "mamba_d_conv": 4, "mamba_n_groups": 1}
GRANITE["layer_types"] = (["mamba"] * 9 + ["attention"]) * 4
DEEPSEEK = config("deepseek_v3", 61, 7168, 128, 128, 18432, 129280, kv_lora_rank=512, q_lora_rank=1536, v_head_dim=128)
DEEPSEEK |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "first_k_dense_replace": 3}
DEEPSEEK |= {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048}
QWEN3 = config("qwen3", 36, 2560, 32, 8, 9728, 151936, head_dim=128, tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("content", "layers", "full_kib_per_token", "billions"),
    [
        (config("llama", 32, 4096, 32, 8, 14336, 128256), (32, 0, 0), 128, 8.03),
        (QWEN3 | {"sliding_window": 4096, "use_sliding_window": False}, (36, 0, 0), 144, 4.02),
        ({"model_type": "qwen3_5", "text_config": QWEN3_5}, (8, 0, 24), 32, 9),
        (QWEN3_NEXT, (12, 0, 36), 24, 80),
        (config("gemma2", 42, 3584, 16, 8, 14336, 256000, head_dim=256, sliding_window=4096), (21, 21, 0), 168, 9.24),
        ({"model_type": "gemma3", "text_config": GEMMA3}, (5, 29, 0), 20, 3.88),
        (GEMMA4, (10, 50, 0), 80, 30.7),
        (GPT_OSS, (12, 12, 0), 24, 20.9),
        (config("mistral", 32, 4096, 32, 8, 14336, 32000, sliding_window=4096), (0, 32, 0), 0, 7.24),
        (config("mistral", 32, 4096, 32, 8, 14336, 32768, sliding_window=None), (32, 0, 0), 128, 7.25),
        (LFM2, (6, 0, 10), 12, 1.17),
        (NEMOTRON, (4, 0, 24), 16, 8.1),
        (GRANITE, (4, 0, 36), 8, 3.19),
        (DEEPSEEK, (61, 0, 0), 68.625, 671),
    ],
)
def test_each_family(tmp_path, content, layers, full_kib_per_token, billions):
    found = shape(tmp_path, content)
    assert (found.full_layers, found.window_layers, found.recurrent_layers) == layers
    assert found.full_bytes_per_token(2) == full_kib_per_token * 1024
    assert found.parameters == pytest.approx(billions * 1e9, rel=0.03)


def test_quantised_weights_are_smaller(tmp_path):
    assert shape(tmp_path, QWEN3).weight_bytes == pytest.approx(8.04e9, rel=0.01)
    assert shape(tmp_path, GPT_OSS).weight_bytes == pytest.approx(13.8e9, rel=0.1)


def test_a_state_gives_vllms_block_size(tmp_path):
    assert enlarged_block_tokens(shape(tmp_path, QWEN3_5), 16) == 528


@pytest.mark.parametrize(
    ("config", "args", "on_gpu", "block_tokens"),
    [
        ({}, [], True, 384),
        ({}, [], False, 640),
        ({"mamba_ssm_dtype": "float32"}, [], True, 640),
        ({}, ["--mamba-ssm-cache-dtype", "float32"], True, 640),
        ({"mamba_ssm_dtype": "float32"}, ["--mamba-ssm-cache-dtype", "bfloat16"], False, 384),
    ],
)
def test_vllms_block_follows_the_precision_of_the_state(tmp_path, config, args, on_gpu, block_tokens):
    """vLLM 0.32 chose both sizes for this model: 384 with a state of 16 bits, and 640 with one of 32."""
    found = shape(tmp_path, RECURRENT | config)
    assert vllm_cache(found, UserFlags(args), None, on_gpu, None, 128).block_tokens == block_tokens


@pytest.mark.parametrize("content", [{}, QWEN3 | {"num_hidden_layers": "x"}, QWEN3 | {"num_hidden_layers": -1}])
def test_a_senseless_config_gets_one_sentence(tmp_path, content):
    with pytest.raises(UserError, match=r"config\.json"):
        shape(tmp_path, content)


def test_a_model_whose_sizes_cannot_be_read_still_tells_whether_it_needs_checkpoints(tmp_path):
    for content, expected in (({"num_layers": 4}, False), ({"layer_types": ["linear_attention"]}, True)):
        (tmp_path / "config.json").write_text(json.dumps(content))
        assert Model("m", tmp_path).needs_checkpoints is expected


def test_the_kind_is_known_only_where_a_server_says_it():
    labels = {"mamba_block_size": "None", "sliding_window": "None", "num_gpu_blocks": "32768", "block_size": "128"}
    assert kind_on_vllm(labels | {"kv_cache_size_tokens": "4194304"}) is None
    assert kind_on_vllm(labels | {"kv_cache_size_tokens": "3158064"}) is Kind.WINDOW
    assert kind_on_vllm(labels | {"mamba_block_size": "16"}) is Kind.RECURRENT
    for pool, kind in ((838860, Kind.WINDOW), (None, Kind.PLAIN)):
        states = [{"memory_usage": {"token_capacity_swa": pool}}]
        assert kind_on_sglang({"uses_mamba_radix_cache": False, "internal_states": states}) is kind
    assert kind_on_sglang({"uses_mamba_radix_cache": True}) is Kind.RECURRENT
    metadata = {"general.architecture": "mamba", "mamba.block_count": 2, "mamba.ssm.conv_kernel": 4}
    assert kind_on_ollama({"model_info": metadata | {"mamba.embedding_length": 8}}) is Kind.RECURRENT
    assert kind_on_vllm({}) is kind_on_sglang({}) is kind_on_ollama({}) is None


def test_names():
    assert is_weightless("Weightless-Window")
    assert not is_weightless("weightless/other")
    assert (default_model(True, "cuda"), default_model(True, "cpu")) == (ACCELERATOR_GGUF, CPU_MODEL)
