project:
  type: website
  output-dir: _docs
  resources: [site.js]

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
          - {section: "K-FAC", contents: "9_source/1_curvature/*.ipynb"}
          - {section: "Parts", contents: "9_source/2_parts/*.ipynb"}
          - {section: "Data", contents: "9_source/3_data/*.ipynb"}
          - {section: "Runs", contents: "9_source/4_run/*.ipynb"}
          - {section: "The online learner", contents: "9_source/5_online/*.ipynb"}
          - {section: "Sweeps", contents: "9_source/5_sweep/*.ipynb"}
          - {section: "Reports", contents: "9_source/6_report/*.ipynb"}
          - {section: "The command line", contents: "9_source/7_cli/*.ipynb"}
          - {section: "On a GPU", contents: "9_source/8_gpu/*.ipynb"}
          - {section: "On a CPU", contents: "9_source/9_cpu/*.ipynb"}
      - contributing.ipynb
