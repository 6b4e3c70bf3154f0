site_name: torchrelay
site_description: Fault-tolerant distributed PyTorch training, on a laptop or on Kubernetes.
strict: true
use_directory_urls: false  # So that site/index.html opens with no server.

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.tabs, search.highlight]

extra_css: [site.css]
hooks: [scripts/docs_site.py]
watch: [README.md, src]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # The source is only parsed, so the build needs no torch.
            docstring_style: null
            filters: ["!^_", "!^TYPE_CHECKING$", "!^on_"]  # on_* are the frameworks' hooks.
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

# scripts/docs_site.py generates index.md from the README, and cli.md, api.md and crd.md from the source.
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-job.md
      - tutorials/project.md
  - How-to guides:
      - Write a training script:
          - guides/checkpoints.md
          - guides/snapshots.md
          - guides/frameworks.md
          - guides/storage.md
          - guides/outputs.md
          - guides/secrets-and-packages.md
          - guides/drill.md
      - Keep it running:
          - guides/spot-nodes.md
          - guides/elastic.md
          - guides/hangs.md
          - guides/node-failures.md
      - See what happened:
          - guides/troubleshooting.md
          - guides/dashboard.md
          - guides/progress.md
          - guides/logs.md
          - guides/debugging.md
          - guides/history.md
          - guides/records.md
          - guides/tensorboard.md
      - Run a cluster:
          - guides/install.md
          - guides/upgrading.md
          - guides/rbac.md
          - guides/security.md
          - guides/monitoring.md
          - guides/scheduling.md
      - Migrate:
          - guides/migrate-from-kubeflow.md
          - guides/migrate-from-trainer.md
          - guides/migrate-from-arena.md
          - guides/migrate-from-kubedl.md
  - Reference:
      - reference/commands.md
      - reference/cli.md
      - reference/python.md
      - reference/api.md
      - reference/jobs.md
      - reference/crd.md
      - reference/supervision.md
      - reference/environment.md
      - reference/operator.md
      - reference/local.md
      - reference/kubeconfig.md
      - reference/limits.md
      - reference/glossary.md
  - Design:
      - design/fault-tolerance.md
      - design/warm-start.md
      - design/architecture.md
      - design/benchmarks.md
  - FAQ: guides/faq.md
  - Development: development.md
