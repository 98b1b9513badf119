"""One line in place of an rpy2 call to `Mclust(x, G, "EEE")` on an AnnData embedding.

pip install -e ".[examples]"
python examples/anndata_embedding.py
"""

import anndata
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import torchgmm


def main() -> None:
    digits = load_digits()  # stands in for cells by genes
    adata = anndata.AnnData(digits.data)
    adata.obsm["X_pca"] = PCA(20, random_state=0).fit_transform(adata.X)

    adata.obs["cluster"] = pd.Categorical(torchgmm.fit_select(adata.obsm["X_pca"], 10, "EEE").labels)

    print(pd.crosstab(adata.obs["cluster"], digits.target, colnames=["digit"]))


if __name__ == "__main__":
    main()
