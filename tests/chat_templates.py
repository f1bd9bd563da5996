"""Chat templates in the styles of published models, and conversations to render with them."""

import json
import random

from tests.test_data_utils.subword_tokenizers import LINES

CHATML = r"""{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# It trims its messages, and a tool call has an end token of its own.
LLAMA3 = r"""{{- bos_token }}
{%- for m in messages %}
    {{- '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' }}
    {%- if 'tool_calls' in m %}
        {%- set call = m.tool_calls[0].function %}
        {{- '<|python_tag|>' + call.name + call.arguments | tojson + '<|eom_id|>' }}
    {%- else %}
        {{- m.content | trim + '<|eot_id|>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""

# It has no generation prompt, and the system prompt and the tools move to the last question.
MISTRAL = r"""{%- set last_question = messages | selectattr('role', 'eq', 'user') | list | last %}
{{- bos_token }}
{%- for m in messages %}
    {%- if m.role == 'user' %}
        {%- if tools and m == last_question %}{{ '[AVAILABLE_TOOLS] ' + tools | tojson }}{% endif %}
        {{- '[INST] ' }}
        {%- if m == last_question and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
        {{- m.content + '[/INST]' }}
    {%- elif m.tool_calls is defined %}
        {{- '[TOOL_CALLS] ' + m.tool_calls | map(attribute='function') | list | tojson + eos_token }}
    {%- elif m.role == 'assistant' %}
        {{- ' ' + m.content | trim + eos_token }}
    {%- elif m.role == 'tool' %}
        {{- '[TOOL_RESULTS] ' + m.content + '[/TOOL_RESULTS]' }}
    {%- endif %}
{%- endfor %}"""

GEMMA = r"""{{- bos_token }}
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for m in (messages[1:] if system else messages) %}
    {%- if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate.') }}{% endif %}
    {{- '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' + (system if loop.first else '') }}
    {{- m.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

# Only the turns after the last question keep their reasoning, and the last turn gets an empty block without any.
QWEN3 = r"""{%- if tools %}{{ '<|im_start|>system\n<tools>\n' + tools | tojson + '\n</tools><|im_end|>\n' }}{% endif %}
{%- set state = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
    {%- if m.role == 'assistant' %}
        {%- set answer = (m.content or '').split('</think>')[-1].lstrip('\n') %}
        {%- set inline = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' %}
        {%- set reasoning = m.reasoning_content or inline %}
        {{- '<|im_start|>assistant\n' }}
        {%- if loop.index0 > state.question and (loop.last or reasoning) %}
            {{- '<think>\n' + reasoning.strip('\n') + '\n</think>\n\n' }}
        {%- endif %}
        {{- answer }}
        {%- for call in m.tool_calls or [] %}
            {{- '\n' if answer or not loop.first else '' }}
            {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif m.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + m.content + '\n</tool_response><|im_end|>\n' }}
    {%- else %}
        {{- '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# A finished conversation gets the EOS token after its last end of turn.
PHI3 = r"""{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}
{{- '<|assistant|>\n' if add_generation_prompt else eos_token }}"""

MARKERS = [
    *("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|python_tag|>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    *(
        "<start_of_turn>",
        "<end_of_turn>",
        "<|system|>",
        "<|user|>",
        "<|assistant|>",
        "<|end|>",
        "<s>",
        "</s>",
    ),
]


def say(role, content, **keys):
    return {"role": role, "content": content, **keys}


def random_chats(count, seed=0):
    """Records of one to three short exchanges."""
    draw, words = random.Random(seed), [word for line in LINES for word in line.split() if word.isalpha()]
    return [
        {
            "messages": [
                say(role, " ".join(draw.sample(words, draw.randint(1, 3))))
                for role in ("user", "assistant") * draw.randint(1, 3)
            ]
        }
        for _ in range(count)
    ]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)
