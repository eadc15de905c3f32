# The page's Jinja template. It is YAML because Flower's bundle carries no HTML files.
html: |
  <!doctype html>
  <html lang="en">
  <head>
  <meta charset="utf-8">
  <meta name="generator" content="FedQuad report">
  <meta name="viewport" content="width=device-width, initial-scale=1">
  <meta http-equiv="Content-Security-Policy"
        content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
  <title>{{ page.title }}</title>
  <style>
  body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #f4f6f8; margin: 0; }
  main { max-width: 1120px; margin: auto; padding: 28px 20px 60px; }
  h1 { font-size: 28px; margin: 0; overflow-wrap: anywhere; }
  h2 { font-size: 20px; margin: 32px 0 12px; }
  h3 { font-size: 15px; margin: 0 0 6px; }
  summary { cursor: pointer; margin-top: 24px; }
  summary h2 { display: inline-block; margin: 0 0 12px; }
  p, .card small { color: #566172; margin: 6px 0 0; overflow-wrap: anywhere; }
  a { color: #0063a0; }
  .alert { background: #fdeee6; color: #8a3200; padding: 10px 16px; border-radius: 8px; }
  .flow { display: flex; flex-wrap: wrap; gap: 14px; }
  .cards { margin-top: 20px; display: grid;
    grid-template-columns: repeat(auto-fill, minmax(240px, 1fr)); }
  .card, figure { background: white; border: 1px solid #dfe3e8; border-radius: 8px; margin: 0;
    padding: 14px 16px; box-sizing: border-box; max-width: 100%; flex: 1 1 auto; }
  .card b { display: block; font-size: 26px; }
  figure p { font-size: 13px; width: 0; min-width: 100%; }
  img { display: block; max-width: 100%; margin: auto; }
  .scroll { overflow: auto; max-height: 720px; }
  table { border-collapse: collapse; width: 100%; font-size: 14px;
    font-variant-numeric: tabular-nums; }
  th, td { padding: 5px 10px; text-align: right; border-bottom: 1px solid #edf0f3; }
  td { white-space: nowrap; unicode-bidi: isolate; }
  th { border-bottom: 2px solid #c8ced6; position: sticky; top: 0; background: white; }
  .name { text-align: left; white-space: normal; }
  .long { white-space: normal; }
  .floor { color: #566172; background: #f7f8fa; }
  </style>
  </head>
  <body>
  <main>
  <h1>{{ page.title }}</h1>
  <p>{{ page.subtitle }}</p>
  {% if page.alert %}<p class="alert">{{ page.alert }}</p>{% endif %}
  <div class="flow cards">
  {% for name, value, remark in page.cards %}
  <div class="card">{{ name }}<b>{{ value }}</b><small>{{ remark }}</small></div>
  {% endfor %}
  </div>
  {% for section in page.sections if section.tables or section.plots or section.links %}
  <details{{ "" if section.folded else " open" }}><summary><h2>{{ section.title }}</h2></summary>
  <div class="flow">
  {% for table in section.tables %}
  <figure><h3>{{ table.title }}</h3>
  <div class="scroll"><table>
  <tr>{% for cell in table.header -%}
  <th{% if loop.index <= table.labels %} class="name"{% endif %}>{{ cell }}</th>
  {%- endfor %}</tr>
  {% for row in table.rows -%}
  <tr{% if loop.revindex <= table.footer %} class="floor"{% endif %}>{% for cell in row -%}
  <td{% if loop.index <= table.labels %} class="name"
  {%- elif cell | length > 30 %} class="long"{% endif %}>{{ cell }}</td>
  {%- endfor %}</tr>
  {% endfor -%}
  </table></div><p>{{ table.note }}</p><p>{{ table.context }}</p></figure>
  {% endfor %}
  {% for plot in section.plots %}
  <figure><h3>{{ plot.title }}</h3>
  <img alt="{{ plot.title }}" src="data:image/svg+xml;base64,{{ images[plot.name] }}">
  <p>{{ plot.caption }}</p></figure>
  {% endfor %}
  {% if section.links %}<figure>
  {% for name, address in section.links %}<div><a href="{{ address }}">{{ name }}</a></div>
  {% endfor %}</figure>{% endif %}
  </div>
  </details>
  {% endfor %}
  </main>
  </body>
  </html>
