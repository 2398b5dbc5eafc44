channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu>=2.11
  - jupyterlab>=4.4
  - pip
  - nodejs=22
  - scikit-learn
