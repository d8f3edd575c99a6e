# conda env create -f environment.yml, from the root of the checkout.
name: retro-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pip
  - anywidget>=0.9
  - backports.zstd>=1.0
  - cloudpickle>=3.0
  - filelock>=3.24
  - h5py>=3.11
  - ipykernel>=7.3
  - ipywidgets>=8.1
  - jupyterlab>=4.4
  - markupsafe>=2.1.2
  - matplotlib-base>=3.9
  - numpy>=2.0
  - pandas>=2.2.2
  - papermill>=2.6
  - psutil>=6.0
  - pyarrow>=17
  - python-xxhash>=3.4.1
  - pytorch>=2.11
  - pyyaml>=6.0
  - regex>=2025.10.22
  - safetensors>=0.8
  - scikit-learn>=1.5
  - scipy>=1.13.1
  - threadpoolctl>=3.1
  - tqdm>=4.66
  - pip:
      # conda-forge's faiss needs an older MKL than its torch brings, and then fails to import.
      - faiss-cpu>=1.11
      # conda-forge's tensorboard wants another protobuf than its torch and pyarrow do.
      - tensorboard>=2.17
      # conda-forge's transformers wants an older huggingface-hub than the workbench does.
      - transformers>=5.18
      - -e .
