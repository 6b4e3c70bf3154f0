# The hooks run the tools in .venv, so they agree with `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: chart
        name: regenerate the Helm chart
        entry: .venv/bin/python scripts/chart.py
        language: system
        files: ^src/torchrelay/(dialects|install|model)/
        pass_filenames: false
      - id: lint
        name: make lint
        entry: make lint
        language: system
        stages: [pre-push]
        always_run: true
        pass_filenames: false
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
