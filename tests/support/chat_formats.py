"""Chat templates written for these tests, each with the behaviour of one family's own."""

CHATML = """
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe helpful.<|im_end|>\n' }}{% endif %}
{%- for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# A date, trimmed contents, and a part for tools that the runtime could not run.
LLAMA3 = """
{%- macro header(who) %}<|start_header_id|>{{ who }}<|end_header_id|>{{ '\n\n' }}{% endmacro %}
{%- set today = strftime_now('%d %b %Y') if strftime_now is defined else 'unknown' %}
{%- set rules = '' %}
{%- if messages[0]['role'] == 'system' %}
  {%- set rules = messages[0]['content'] | trim %}
  {%- set messages = messages[1:] %}
{%- endif %}
{{- bos_token + header('system') }}Date: {{ today ~ '\n\n' ~ rules }}
{%- if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}<|eot_id|>
{%- for turn in messages %}
  {%- if 'tool_calls' in turn or turn.role in ('tool', 'ipython') %}{{ turn | tojson }}
  {%- else %}{{ header(turn.role) + turn.content | trim }}<|eot_id|>{% endif %}
{%- endfor %}
{{- header('assistant') if add_generation_prompt }}"""

# Reasoning is dropped from the answers before the last real question.
QWEN3 = """
{%- set state = namespace(question=messages | length - 1, found=false) %}
{%- for turn in messages[::-1] %}
  {%- set is_result = turn.content.startswith('<tool_response>') and turn.content.endswith('</tool_response>') %}
  {%- if not state.found and turn.role == 'user' and not is_result %}
    {%- set state.found = true %}{% set state.question = messages | length - loop.index %}
  {%- endif %}
{%- endfor %}
{%- for turn in messages %}
  {%- set body = turn.content %}{% set thought = '' %}
  {%- if turn.role == 'assistant' and '</think>' in body %}
    {%- set thought = body.split('</think>')[0].split('<think>')[-1].strip('\n') %}
    {%- set body = body.split('</think>')[-1].lstrip('\n') %}
  {%- endif %}
  {{- '<|im_start|>' + turn.role + '\n' }}
  {%- if turn.role == 'assistant' and loop.index0 > state.question and (loop.last or thought) %}
    {{- '<think>\n' + thought + '\n</think>\n\n' }}
  {%- endif %}
  {{- body + '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}
{%- if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"""

# The system message opens the first turn, and turns must alternate.
GEMMA = """
{%- set has_rules = messages[0].role == 'system' %}
{{- bos_token }}
{%- for turn in (messages[1:] if has_rules else messages) %}
  {%- if (turn.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Turns must\nalternate') }}{% endif %}
  {{- '<start_of_turn>' + ('model' if turn.role == 'assistant' else turn.role) + '\n' }}
  {{- messages[0].content + '\n\n' if has_rules and loop.first else '' }}
  {%- if turn.content is string %}{{ turn.content | trim }}
  {%- elif turn.content is iterable %}{{ turn.content | map(attribute='text') | join }}{% endif %}
  {{- '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' }}"""

# The system message joins the last question, and any question equal to it.
MISTRAL = """
{%- set questions = messages | selectattr('role', 'equalto', 'user') | list %}
{%- if messages[0].role == 'system' %}{% set rules = messages[0].content %}{% endif %}
{{- bos_token }}
{%- for turn in messages[1 if rules is defined else 0:] %}
  {%- if turn.role == 'user' %}
    {{- '[INST] ' + (rules + '\n\n' if rules is defined and turn == questions[-1] else '') + turn.content + '[/INST]' }}
  {%- elif turn.role == 'assistant' %}{{ ' ' + turn.content | trim + eos_token }}
  {%- else %}{{ raise_exception('No ' + turn.role + ' message here') }}{% endif %}
{%- endfor %}"""

# An empty system message is left out.
PHI3 = """
{%- for turn in messages if turn.role != 'system' or turn.content %}
  {{- {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|assistant|>'}[turn.role] }}
  {{- '\n' + turn.content + '<|end|>\n' }}
{%- endfor %}
{{- '<|assistant|>\n' if add_generation_prompt else eos_token }}"""

# By the name of the pipeline that each goes with.
FORMATS = {
    "smollm2": CHATML,
    "llama3": LLAMA3,
    "qwen": QWEN3,
    "gemma": GEMMA,
    "mistral": MISTRAL,
    "llama2": MISTRAL,
    "phi3": PHI3,
    "flags-bytes": CHATML,
    "flags-prepend": GEMMA,
    "flags-metaspace": MISTRAL,
}

# Between them, these use every part of Jinja that the C runtime has.
SNIPPETS = [
    "{{ 7 // 2 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 7 % -3 }} {{ 2 * 3 - true }} {{ none }} {{ 1 == true }} {{ nothing }}",
    "{{ 1 < 2 }}{{ 2 <= 2 }}{{ 1 > 2 }}{{ 1 >= 2 }}{{ 3 is odd }}{{ 3 is even }}{{ 'a' not in 'abc' }}{{ '' in '' }}",
    "{{ '' or 0 or 'x' }}{{ 'x' and [] | length }}{{ 'x' in nothing }}{{ nothing == other }}{{ none == nothing }}",
    "{% for v in [nothing, none, true, false, 0, 'a', [], {}, namespace()] %}{{ v is defined }}{{ v is none }}"
    "{{ v is true }}{{ v is false }}{{ v is boolean }}{{ v is integer }}{{ v is number }}{{ v is string }}"
    "{{ v is mapping }}{{ v is iterable }}{{ v is sequence }}{{ v is undefined }}{{ not v }}{% endfor %}",
    "{% set s = messages[1].content %}{% for a in [none, -9, -2, 0, 3, 9] %}{% for b in [none, -9, -1, 0, 2, 9] %}"
    "{% for c in [none, -2, -1, 3] %}{{ s[a:b:c] }}/{% endfor %}{% endfor %}{% endfor %}{{ s[-1] }}{{ s[6] }}",
    "{% set s = messages[1].content %}{{ s | length }}{{ s.split(',') | join('+') }}{{ s.split(',', 1)[1] }}"
    "{{ s.replace(',', '--', 2) }}{{ s | replace('é', 1) }}{{ s.strip('éa') }}{{ s | last }}{{ s | list | join(0) }}",
    "[{{ messages[0].content.lstrip() }}][{{ messages[0].content.rstrip() }}][{{ nothing | trim }}]{{ 'aB c' | upper }}"
    "{{ 'aB C' | capitalize }}{{ 'aB'.lower() }}{{ 5 | string + 'x' }}{{ 'a'.endswith('ba') }}",
    "{% for m in messages %}{{ loop.index }}{{ loop.revindex }}{{ loop.revindex0 }}{{ loop.length }}{{ loop.last }}"
    "{% for c in m.content %}{{ loop.index0 }}{% else %}{{ loop.index }}{% endfor %}{{ loop.first }}"
    "{{ loop.previtem.role if loop.previtem }}{{ loop.nextitem is defined }}{% endfor %}",
    "{% set x = 1 %}{% for m in messages %}{{ x }}{% set x = x + 1 %}{% if loop.first %}{% set y = 5 %}{% endif %}"
    "{{ x }}{{ y }}{% endfor %}{{ x }}{{ y }}{{ m }}",
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}{{ i }}{% endfor %}"
    "{% for i in range(2) %}{% break %}{% else %}none{% endfor %}{{ range(5, -2, -3) | join }}{{ range(3, 1) | join }}",
    "{% set n = namespace(done=false) %}{% for m in messages if not n.done %}{{ m.role }}{% set n.done = true %}"
    "{% set n.extra = 2 %}{% endfor %}{{ n.extra }}{% for m in messages if m.content %}{{ loop.last }}{% endfor %}",
    "{% macro count(n, mark='!', m=none) %}{{ n }}{{ late }}{{ count(n - 1, mark=mark) if n else mark }}{% endmacro %}"
    "{% set late = '.' %}{% for late in [1] %}{{ count(2) }}{{ count(1, '?') | length }}{% endfor %}",
    "{% set x = 1 %}{% set text %}{% set x = 2 %} {{ x }} {% endset %}{{ text | trim }}{{ x }}"
    "{% generation %}{% set x = 3 %}{{ x }}{% endgeneration %}{{ x }}",
    "{{ nothing | default('d') }}{{ '' | default('d') }}{{ '' | d('e', true) }}{{ none | default(1, boolean=true) }}"
    "{{ messages[0].get('name') }}{{ messages[0].get('name', 'n') }}{{ messages[0].name }}{{ messages[0] | length }}",
    "{{ messages[1] == messages[3] }}{{ messages[1] == {'content': 'a,b,,é', 'role': 'user'} }}"
    "{{ [1] + [2] == [1, 2] }}{{ tools | selectattr('type') | list | length }}"
    "{{ messages | rejectattr('role', 'in', ['user']) | map(attribute='role') | join(' ') }}"
    "{{ (messages | selectattr('content') | first).role }}{{ [0, 1, 2] | select | join }}{{ [1, 2] | reverse | join }}",
    "{{ strftime_now('%Y %y %m %-m %d %-d %H:%M:%S %B %b %A %a 100%%') }}",
]
