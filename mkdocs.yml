site_name: Relume
# `make docs` gathers the pages there, laid out as in the repository, so that the same links work in both.
docs_dir: build/pages
site_dir: build/site
strict: true
theme:
  name: readthedocs
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - docs/tutorial.md
  - How to:
      - docs/exact-resume.md
      - docs/proof.md
      - docs/objects.md
      - docs/data-loading.md
      - docs/drill.md
      - docs/frameworks.md
      - docs/clusters.md
      - docs/redundancy.md
      - docs/archive.md
      - docs/staging.md
      - docs/sharding.md
      - docs/changing-a-run.md
      - docs/healing.md
      - docs/simulations.md
      - docs/c-and-fortran.md
      - docs/migrating.md
      - docs/troubleshooting.md
  - Reference:
      - docs/terms.md
      - docs/api.md
      - docs/command.md
      - docs/format.md
      - docs/performance.md
      - docs/footprint.md
      - docs/reliability.md
      - docs/tested.md
      - CHANGELOG.md
  - Examples:
      - examples/heat/README.md
      - examples/knowledge_graph/README.md
  - Contributing:
      - CONTRIBUTING.md
      - docs/architecture.md
