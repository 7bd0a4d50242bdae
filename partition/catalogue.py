"""The graphs that `--graph` knows by name, and where their files come from."""

from __future__ import annotations

from dataclasses import dataclass

PLANETOID_PARTS = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")
SAINT_FILES = ("adj_full.npz", "feats.npy", "class_map.json", "role.json")
REDDIT_FILES = ("reddit_data.npz", "reddit_graph.npz")
OGB_TEXT_FILES = ("edge.csv.gz", "node-feat.csv.gz", "node-label.csv.gz", "num-node-list.csv.gz")
OGB_BINARY_FILES = ("data.npz", "node-label.npz")


@dataclass(frozen=True)
class Download:
    url: str
    target: str
    """The file to write or, with `unpack`, the folder to unpack into; relative to the dataset's folder."""
    unpack: bool = False


@dataclass(frozen=True)
class Dataset:
    name: str
    files: tuple[str, ...] = ()
    """Relative to the dataset's folder."""
    downloads: tuple[Download, ...] = ()
    other_folders: tuple[str, ...] = ()
    """What other tools call the folder; PyG leaves some directly in the root."""
    random_data: tuple[int, int, int] | None = None
    """For a graph that is only edges: its vertices, and the widths of its random features and labels."""

    @property
    def folders(self) -> list[str]:
        """Where under the root it may lie, in order. PyG adds the name to a root that often ends in it already."""
        names = (self.name, self.name.lower())
        return [*names, *self.other_folders, *(f"{outer}/{inner}" for outer in names for inner in names)]


def _in_raw(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"raw/{name}" for name in names)


def _planetoid(name: str) -> Dataset:
    files = tuple(f"ind.{name.lower()}.{part}" for part in PLANETOID_PARTS)
    site = "https://github.com/kimiyoung/planetoid/raw/master/data"
    downloads = tuple(Download(f"{site}/{file}", f"raw/{file}") for file in files)
    return Dataset(name, _in_raw(files), downloads, (f"Planetoid/{name}", f"Planetoid/{name.lower()}"))


def _saint(name: str, *drive_ids: str) -> Dataset:
    site = "https://drive.usercontent.google.com/download?confirm=t&id="
    files = _in_raw(SAINT_FILES)
    return Dataset(name, files, tuple(Download(site + key, file) for key, file in zip(drive_ids, files, strict=True)))


def _ogb(name: str, archive: str, files: tuple[str, ...]) -> Dataset:
    download = Download(f"https://snap.stanford.edu/ogb/data/nodeproppred/{archive}.zip", ".", unpack=True)
    folder = name.replace("-", "_")
    return Dataset(name, (*_in_raw(files), "split"), (download,), (folder, archive, f"{folder}_pyg", f"{folder}_dgl"))


DATASETS = (
    Dataset("synthetic"),
    _planetoid("Cora"),
    _planetoid("CiteSeer"),
    _planetoid("PubMed"),
    Dataset(
        "Reddit", _in_raw(REDDIT_FILES), (Download("https://data.dgl.ai/dataset/reddit.zip", "raw", True),), (".",)
    ),
    _ogb("ogbn-arxiv", "arxiv", OGB_TEXT_FILES),
    _ogb("ogbn-products", "products", OGB_TEXT_FILES),
    _ogb("ogbn-papers100M", "papers100M-bin", OGB_BINARY_FILES),
    _saint(
        "Flickr",
        "1crmsTbd1-2sEXsGwa2IKnIB7Zd3TmUsy",
        "1join-XdvX3anJU_MLVtick7MgeAQiWIZ",
        "1uxIkbtg5drHTsKt-PAsZZ4_yJmgFmle9",
        "1htXCtuktuCW8TR8KiKfrFDAxUgekQoV7",
    ),
    _saint(
        "Yelp",
        "1Juwx8HtDwSzmVIJ31ooVa1WljI4U5JnA",
        "1Zy6BZH_zLEjKlEFSduKE5tV9qqA_8VtM",
        "1VUcBGr0T0-klqerjAjxRmAqFuld_SMWU",
        "1NI5pa5Chpd-52eSmLW60OnB3WS5ikxq_",
    ),
    _saint(
        "Reddit2",
        "1sncK996BM5lpuDf75lDFqCiDZyErc1c2",
        "1ZsHaJ0ussP1W722krmEIp_8pwKAoi5b3",
        "1JF3Pjv9OboMNYs2aXRQGbJbc4t_nDd5u",
        "1nJIKd77lcAGU4j-kVNx_AIGEkveIKz3A",
    ),
    _saint(
        "AmazonProducts",
        "17qhNA8H1IpbkkR-T2BmPQm8QNW5do-aa",
        "10SW8lCvAj-kb6ckkfTOC5y0l8XXdtMxj",
        "1LIl4kimLfftj4-7NmValuWyCQE8AaE7P",
        "1npK9xlmbnjNkV80hK2Q68wTEVOFjnt4K",
    ),
    Dataset("Amazon", ("processed/data.pt",), random_data=(14_249_639, 300, 24)),
    Dataset(
        "subgraph3", ("processed/data.pt",), other_folders=("protein", "Protein"), random_data=(8_745_542, 128, 256)
    ),
    Dataset("subgraph5", ("processed/data.pt",), random_data=(2_186_385, 128, 256)),
)


def find_dataset(name: str) -> Dataset | None:
    wanted = name.lower().replace("_", "-")
    return next((dataset for dataset in DATASETS if dataset.name.lower() == wanted), None)
