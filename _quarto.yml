# `make docs` writes index.qmd and reference/, then renders.
project:
  type: website
  output-dir: _site
  render:
    - index.qmd
    - CHANGELOG.md
    - reference/*.qmd
    - nbs/**/*.ipynb
    - results/**/*.ipynb
    - "!nbs/studies/"
    # Sizes that are not committed.
    - "!results/ladder/"
    - "!results/mesa/controls/"
    - "!results/mesa/*-quick/"
    - "!results/benchmarks-full/"

execute:
  enabled: false
ipynb-filters:
  - scripts/site/notebook_filter.py

website:
  title: mesa-lit
  search: true
  page-navigation: true
  navbar:
    background: primary
    left:
      - {text: Results, href: results/mesa/phase6-v3-4/PHASE6_V34_RESULTS.ipynb}
      - {text: Guide, href: nbs/guide/00_running.ipynb}
      - {text: Book, href: nbs/index.ipynb}
      - {text: Reference, href: reference/index.qmd}
  sidebar:
    collapse-level: 1
    contents:
      - {text: Home, href: index.qmd}
      - section: Results
        contents:
          - {text: Mesa v3.4, href: results/mesa/phase6-v3-4/PHASE6_V34_RESULTS.ipynb}
          - {text: Mesa v3.5, href: results/mesa/phase6-v3-5/PHASE6_V35_RESULTS.ipynb}
          - {text: Mesa v3.6, href: results/mesa/phase6-v3-6/PHASE6_V36_RESULTS.ipynb}
          - {text: Controls, href: results/mesa/controls-full/CONTROLS_RESULTS.ipynb}
          - {text: Replication, href: results/mesa/replication/REPLICATION_RESULTS.ipynb}
          - {text: The ladder, href: results/ladder-full/LADDER_RESULTS.ipynb}
          - {text: The ladder on TwoRoom, href: results/tworoom/TWOROOM_RESULTS.ipynb}
          - {text: Benchmarks, href: results/benchmarks/BENCHMARKS.ipynb}
      - {section: Guide, contents: nbs/guide/*.ipynb}
      - nbs/index.ipynb
      - section: Mesa
        contents:
          - {section: The bump world, contents: nbs/mesa/bump/*.ipynb}
          - {section: The engine, contents: nbs/mesa/engine/*.ipynb}
          - {section: Patching, contents: nbs/mesa/patching/*.ipynb}
          - {section: Experiments, contents: nbs/mesa/*.ipynb}
          - {section: Controls, contents: nbs/mesa/controls/*.ipynb}
          - {section: Attribution, contents: nbs/mesa/attribution/*.ipynb}
          - {section: Training, contents: nbs/mesa/training/*.ipynb}
          - {section: Other agents, contents: nbs/mesa/agents/*.ipynb}
      - section: The ladder
        contents:
          - {section: Experiments, contents: nbs/ladder/*.ipynb}
          - {section: Data, contents: nbs/ladder/data/*.ipynb}
          - {section: Models, contents: nbs/ladder/models/*.ipynb}
          - {section: Federation, contents: nbs/ladder/training/*.ipynb}
      - section: Appendix
        contents:
          - {section: Core, contents: nbs/core/*.ipynb}
          - {section: Command line, contents: nbs/cli/*.ipynb}
          - {section: Commands, contents: nbs/cli/commands/*.ipynb}
          - {section: Benchmark peers, contents: nbs/bench/*.ipynb}
      - {section: Reference, contents: reference/*.qmd}
      - {text: Changes, href: CHANGELOG.md}

format:
  html:
    theme:
      light: [default, scripts/site/theme.scss, scripts/site/light.scss]
      dark: [default, scripts/site/theme.scss, scripts/site/dark.scss]
    respect-user-color-scheme: true
    highlight-style: a11y
    lightbox: true
    toc: true
    toc-expand: true
    html-math-method: mathml  # no request leaves the site
    include-after-body: scripts/site/tables.html
    grid:
      body-width: 950px
      sidebar-width: 230px
      margin-width: 200px
