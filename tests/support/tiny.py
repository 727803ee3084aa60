"""Tiny random models with a Hermes-style template, built on the spot."""

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from _pawl_core.modeling import model_class

END = "<|end|>"

TEMPLATE = """
{%- if tools %}<|turn|>tools
{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|end|>{% endif %}
{%- for message in messages %}<|turn|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
{% endif %}"""

TEMPLATE_WITHOUT_TOOLS = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}<|turn|>"

_CORPUS = [
    '\n{"name": "route_ticket", "arguments": {"desk": "cards", "urgent": true, "note": "false"}}\n',
    "system user assistant tool tools Route every ticket. My card is lost. Sent to the desk. Hello there!",
    '"payments" "fraud" "accounts" "lookup" "cards"',
]

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
}
_SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# As deep as the text model, so that a layer's number does not tell the two apart.
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "out_hidden_size": 64}

# One for each way of mixing tokens. The costlier tests run on these.
KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
}
# With a `vision_config`, it is a multimodal wrapper, and the other settings are its text model's.
ARCHITECTURES = KINDS | {
    "qwen3_moe": _EXPERTS,
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        **dict.fromkeys(["n_group", "topk_group"], 1),
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 16),
    },
    "gpt_oss": _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5": _DELTA_NET | {"vision_config": _QWEN_TOWER},
    "qwen3_vl": {"head_dim": 16, "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    "mistral3": {"head_dim": 16, "sliding_window": None, "vision_config": _TOWER},
    "gemma3": _SLIDING | {"vision_config": _TOWER},
    "gemma4": {
        **_SLIDING,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 1024,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "initializer_range": 0.05,
        "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    },
}


def build_model(folder, kind="llama", template=TEMPLATE, vocabulary=600, tags="added", corpus=(), **shape):
    """The `tags` of calls and thoughts are "added" tokens, "special" ones, or "text"."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocabulary, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*_CORPUS, *corpus], trainer)
    backend.add_special_tokens([END, "<|turn|>"])
    if tags != "text":
        add = backend.add_special_tokens if tags == "special" else backend.add_tokens
        add(["<tool_call>", "</tool_call>", *(["<think>", "</think>"] if "<think>" in template else [])])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=template)
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    settings = {
        "vocab_size": len(tokenizer),
        **SHAPE,
        "eos_token_id": tokenizer.eos_token_id,
        **ARCHITECTURES.get(kind, {}),
        **shape,
    }
    if tower := settings.pop("vision_config", None):
        settings = {"text_config": settings, "vision_config": dict(tower)}
    config = AutoConfig.for_model(kind, **settings)
    model_class(config).from_config(config).save_pretrained(folder)
    return folder


def teach(folder, replies, messages, tools):
    """Trains a whole tiny model to give each of `replies` equally often, as a real base model knows its format."""
    return teach_steps(folder, [(messages, reply) for reply in replies], tools)


def teach_steps(folder, steps, tools):
    """Each step is some messages and a reply to them."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    options = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
    rows = [
        (tokenizer.apply_chat_template(messages, **options), tokenizer.encode(reply + END)) for messages, reply in steps
    ]
    return teach_tokens(folder, rows)


def teach_tokens(folder, pairs, steps=100, rate=1e-2, last_share=1):
    """Each pair is a prompt and its reply. The rate falls to `last_share` of itself."""
    model, _ = load(folder)
    prompts, rows = [prompt for prompt, _ in pairs], [torch.tensor(prompt + reply) for prompt, reply in pairs]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    inputs = labels.clamp(min=0)
    for row, prompt in zip(labels, prompts, strict=True):
        row[: len(prompt)] = -100
    is_taught = labels[:, 1:] >= 0
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, last_share, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        hidden = model.base_model(input_ids=inputs).last_hidden_state[:, :-1][is_taught]
        cross_entropy(model.lm_head(hidden), labels[:, 1:][is_taught]).backward()
        optimizer.step()
        schedule.step()
    model.save_pretrained(folder)
    return folder


def load(folder):
    model = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, use_kernels=False)
    return model.eval(), AutoTokenizer.from_pretrained(folder)


def random_adapter(model_folder, adapter_folder, seed=0, rank=4):
    """Saves an adapter as PEFT does, and returns the model with it applied."""
    torch.manual_seed(seed)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(load(model_folder)[0], config)
    model.save_pretrained(adapter_folder)
    return model.eval()


@torch.no_grad()
def logprobs_of(model, prompt, tokens):
    """By one plain forward pass, as a reference."""
    logits = model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
