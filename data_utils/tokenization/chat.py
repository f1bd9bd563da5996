"""The chat tokens and the default chat template of megalm's own tokenizers."""

CHAT_TOKENS = ("<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE_FILE = "chat_template.jinja"

# ChatML. Tools, tool calls and reasoning stand between tags that are ordinary text.
_TEMPLATE = r"""{%- if tools %}
    {{- 'TURN_STARTsystem\n<tools>\n' }}
    {%- for tool in tools %}
        {{- tool | tojson ~ '\n' }}
    {%- endfor %}
    {{- '</tools>TURN_END\n' }}
{%- endif %}
{%- macro text_of(content) %}
    {%- if content is string %}
        {{- content }}
    {%- elif content is sequence and content is not mapping and content | rejectattr('text', 'string') | list == [] %}
        {{- content | map(attribute='text') | join }}
    {%- elif content is defined %}
        {{- content | tojson }}
    {%- endif %}
{%- endmacro %}
{%- for message in messages %}
    {{- 'TURN_START' ~ message.role ~ '\n' }}
    {%- if message.role == 'assistant' %}
        {%- generation %}
            {%- if message.reasoning_content %}
                {{- '<think>' ~ message.reasoning_content ~ '</think>' }}
            {%- endif %}
            {{- text_of(message.content) }}
            {%- for call in message.tool_calls or [] %}
                {{- '<tool_call>' ~ (call.function or call) | tojson ~ '</tool_call>' }}
            {%- endfor %}
            {{- 'TURN_END' }}
        {%- endgeneration %}
    {%- else %}
        {{- text_of(message.content) ~ 'TURN_END' }}
    {%- endif %}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'TURN_STARTassistant\n' }}
{%- endif %}
"""


def chatml_template(start: str, end: str) -> str:
    """Return the default template, with these special tokens around each turn."""
    return _TEMPLATE.replace("TURN_START", start).replace("TURN_END", end)
