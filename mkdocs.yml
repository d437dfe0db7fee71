# Zensical reads this file: `zensical serve`, or `zensical build --clean --strict`.
site_name: fp8kit
site_description: Exact, fast 8-bit floats for NumPy, PyTorch and JAX
site_dir: build/site
strict: true
use_directory_urls: false # so that the built site also opens from disk, though without search

# tools/api_reference.py checks the navigation and the docstrings.
validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]

extra_css: [manual.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: ["tools/api_reference.py:Check", "tools/api_reference.py:Prepare"]
            filters: ["!^_"]
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false }

nav:
  - Start:
      - Overview: index.md
      - Installing: install.md
      - Arrays: arrays.md
      - Matrix products: matmul.md
      - NVFP4 and MXFP4: fp4.md
      - NumPy dtypes: dtypes.md
  - Ship models:
      - Tutorial: tutorials/ship.md
      - Checkpoints: checkpoints.md
      - Will it load?: loaders.md
      - Diffusion models: diffusers.md
      - Choosing a scheme: evaluation.md
      - Calibration: calibration.md
      - Running a model: loading.md
  - Train:
      - Tutorial: tutorials/train.md
      - PyTorch: training.md
      - Fine-tuning and exporting: fine-tuning.md
      - JAX and StableHLO: jax.md
      - Lightning Thunder: thunder.md
      - On a GPU: gpu.md
  - Kernels and compilers:
      - Tutorial: tutorials/kernels.md
      - Testing kernels: testing.md
      - C++, CUDA and SYCL: cpp.md
      - SPIR-V: spirv.md
      - MLIR: mlir.md
      - Other systems' casts: systems.md
  - Reference:
      - Numerics: numerics.md
      - Performance: performance.md
      - Glossary: glossary.md
      - API:
          - fp8kit: api/fp8kit.md
          - fp8kit.checkpoint: api/checkpoint.md
          - fp8kit.torch: api/torch.md
          - fp8kit.jax: api/jax.md
          - fp8kit.testing: api/testing.md
          - fp8kit.compilers: api/compilers.md
