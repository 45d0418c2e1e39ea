"""Tools for a chat template that has none. It is Jinja, so that an exported model carries it."""

_PREAMBLE = r"""
{#- Tools as plain text: defined in the first message, called within a reply, and answered in a user turn. #}
{%- set plain = namespace(tools=tools, messages=[], results=[]) %}
{%- macro definitions() %}
    {{- 'Tools:\n' }}
    {%- for tool in plain.tools %}
        {{- (tool.function or tool) | tojson ~ '\n' }}
    {%- endfor %}
    {{- 'To use one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>\n\n' }}
{%- endmacro %}
{%- macro calls_in(message) %}
    {%- for each in message.tool_calls or [] %}
        {%- set function = each.function or each %}
        {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
        {{- '\n' if not loop.first }}
        {{- '<tool_call>{"name": ' ~ function.name | tojson ~ ', "arguments": ' ~ arguments ~ '}</tool_call>' }}
    {%- endfor %}
{%- endmacro %}
{%- for message in messages %}
    {%- set content = message.content or '' %}
    {%- set text = content if content is string else content | map(attribute='text') | select | join %}
    {%- set before = definitions() if plain.tools and loop.first else '' %}
    {%- set after = ('\n' if text else '') ~ calls_in(message) if message.tool_calls else '' %}
    {%- if message.role == 'tool' %}
        {%- set plain.results = plain.results + ['<tool_response>' ~ text ~ '</tool_response>'] %}
        {%- if loop.last or loop.nextitem.role != 'tool' %}
            {%- set results = plain.results | join('\n') %}
            {%- set results = results if content is string else [{'type': 'text', 'text': results}] %}
            {%- set plain.messages = plain.messages + [{'role': 'user', 'content': results}] %}
            {%- set plain.results = [] %}
        {%- endif %}
    {%- elif before or after %}
        {%- if content is string %}
            {%- set content = before ~ content ~ after %}
        {%- else %}
            {%- set head = [{'type': 'text', 'text': before}] if before else [] %}
            {%- set content = head + content + ([{'type': 'text', 'text': after}] if after else []) %}
        {%- endif %}
        {%- set others = dict(message.items() | rejectattr('0', 'eq', 'tool_calls')) %}
        {%- set plain.messages = plain.messages + [dict(others, content=content)] %}
    {%- else %}
        {%- set plain.messages = plain.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = plain.messages %}
{%- set tools = none %}
{{- '' }}""".lstrip()


def with_plain_tools(template: str | dict[str, str]) -> str | dict[str, str]:
    """A conversation without tools comes out as it did before."""
    if isinstance(template, dict):
        return {name: _PREAMBLE + each for name, each in template.items()}
    return _PREAMBLE + template
