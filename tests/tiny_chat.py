"""A tiny saved model with a chat template."""

from tests.tiny_models import tiny_model, tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'w3', 'user': 'w4', 'assistant': 'w5'}[m.role] }} "
    "{{ m.content }} w6 {% endfor %}{% if add_generation_prompt %}w5{% endif %}"
)


def saved_chat(folder, model_type="llama", template=TEMPLATE, generation=None, **changes):
    """Its answers have no end token, unless `generation` names one."""
    tokenizer, model = tiny_tokenizer(), tiny_model(model_type, **changes)
    tokenizer.chat_template = template
    model.generation_config.update(**{"eos_token_id": 999} | (generation or {}))
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)
