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
          - {section: "Files", contents: "9_source/01_files/*.ipynb"}
          - {section: "On a CPU", contents: "9_source/02_cpu/*.ipynb"}
          - {section: "On a GPU", contents: "9_source/03_gpu/*.ipynb"}
          - {section: "K-FAC", contents: "9_source/04_curvature/*.ipynb"}
          - {section: "Parts", contents: "9_source/05_parts/*.ipynb"}
          - {section: "Learners", contents: "9_source/06_learners/*.ipynb"}
          - {section: "Data", contents: "9_source/07_data/*.ipynb"}
          - {section: "Building a learner", contents: "9_source/08_build/*.ipynb"}
          - {section: "The online learner", contents: "9_source/09_online/*.ipynb"}
          - {section: "Runs", contents: "9_source/10_run/*.ipynb"}
          - {section: "Sweeps", contents: "9_source/11_sweep/*.ipynb"}
          - {section: "Reports", contents: "9_source/12_report/*.ipynb"}
          - {section: "The command line", contents: "9_source/13_cli/*.ipynb"}
      - contributing.ipynb
