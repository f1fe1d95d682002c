project:
  type: website
  output-dir: _docs
  resources: [site.js, "live/*"]

wrap: none  # for the README

format:
  html:
    theme: default
    css: styles.css
    include-in-header: {text: '<script defer src="/site.js"></script>'}
    toc: true
    html-math-method: mathml  # needs no script, so it renders offline
    highlight-style: github
    grid: {body-width: 860px, sidebar-width: 250px, margin-width: 180px}

website:
  title: ocar_repro
  page-navigation: true
  sidebar:
    style: floating
    search: true
    collapse-level: 1
    contents:
      - {href: index.ipynb, text: Overview}
      - {section: "The book", contents: "1_book/*.ipynb"}
      - {section: "The methods", contents: "2_methods/*.ipynb"}
      - {section: "Guides and reference", contents: "3_guides/*.ipynb"}
      - {section: "The evidence", contents: "4_evidence/*.ipynb"}
      - section: "The source"
        contents:
          - {section: "K-FAC", contents: "9_source/04_curvature/*.ipynb"}
          - {section: "Networks and their inputs", contents: "9_source/05_nn/*.ipynb"}
          - {section: "The replay buffer and the head", contents: "9_source/06_methods/*.ipynb"}
          - {section: "Streams, metrics and the loop", contents: "9_source/07_benchmarks/*.ipynb"}
          - {section: "On a CPU", contents: "9_source/02_cpu/*.ipynb"}
          - {section: "On a GPU", contents: "9_source/03_gpu/*.ipynb"}
      - contributing.ipynb
