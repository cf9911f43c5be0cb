"""The official archives of each benchmark dataset, and the directory tree that they unpack to."""

from typing import NamedTuple

CITYSCAPES_SITE = "https://www.cityscapes-dataset.com/downloads/"


class DatasetArchives(NamedTuple):
    title: str
    file_names: str
    site: str
    tree: str
    download_name: str | None = None  # for `lpld download datasets=`

    @property
    def advice(self) -> str:
        text = f"Get {self.file_names} from {self.site} and unpack, so that data_root has:\n  {self.tree}"
        if self.download_name:
            text += f"\n`lpld download datasets={self.download_name}` does that."
        return text


CITYSCAPES = DatasetArchives(
    "Cityscapes",
    "leftImg8bit_trainvaltest.zip",
    CITYSCAPES_SITE,
    "leftImg8bit/{train,val}/CITY/*_leftImg8bit.png",
)
FOGGY_CITYSCAPES = DatasetArchives(
    "Foggy Cityscapes",
    "leftImg8bit_trainvaltest_foggy.zip",
    CITYSCAPES_SITE,
    "leftImg8bit_foggy/{train,val}/CITY/*_leftImg8bit_foggy_beta_0.02.png",
)
GT_FINE = DatasetArchives(
    "gtFine", "gtFine_trainvaltest.zip", CITYSCAPES_SITE, "gtFine/{train,val}/CITY/*_gtFine_instanceIds.png"
)
KITTI = DatasetArchives(
    "KITTI",
    "data_object_image_2.zip and data_object_label_2.zip",
    "https://www.cvlibs.net/datasets/kitti/eval_object.php",
    "training/{image_2/*.png,label_2/*.txt}",
)
SIM10K = DatasetArchives(
    "Sim10k",
    "repro_10k_images.tgz and repro_10k_annotations.tgz",
    "https://fcav.engin.umich.edu/projects/driving-in-the-matrix",
    "VOC2012/{JPEGImages,Annotations}",
)
VOC = DatasetArchives(
    "Pascal VOC 2007 + 2012",
    "VOCtrainval_06-Nov-2007.tar and VOCtrainval_11-May-2012.tar",
    "http://host.robots.ox.ac.uk/pascal/VOC/",
    "VOCdevkit/{VOC2007,VOC2012}/{JPEGImages,Annotations,ImageSets/Main/trainval.txt}",
    "voc",
)
BDD100K = DatasetArchives(
    "BDD100K",
    "the 100K images, and either the labels of 2018 or bdd100k_det_20_labels_trainval.zip,",
    "http://bdd-data.berkeley.edu/download.html",
    "images/100k/{train,val}/*.jpg, and labels/100k/{train,val}/*.json or\n  "
    "labels/bdd100k_labels_images_{train,val}.json or labels/det_20/det_{train,val}.json",
)
ART = {
    style: DatasetArchives(
        style.capitalize(),
        f"{style}.zip",
        "https://github.com/naoto0804/cross-domain-detection/tree/master/datasets",
        f"{style}/{{JPEGImages,Annotations,ImageSets/Main/{{train,test}}.txt}}",
        style,
    )
    for style in ("clipart", "watercolor", "comic")
}
