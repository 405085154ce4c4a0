"""Write the README's sample to samples/tissue: a stained section of colon, with a few scribbles.

    python examples/sample_tissue.py

The micrograph ships with scikit-image. It is from the Center for Microscopy and Molecular Imaging, and has no
known copyright restrictions. The scribbles only illustrate the label format: no pathologist drew them.
"""

from pathlib import Path

from PIL import Image, ImageDraw
from skimage import data

SCRIBBLE_POLYLINES = {
    "stroma": [
        [(115, 245), (165, 300), (190, 370), (215, 440)],
        [(235, 400), (243, 335), (280, 296), (335, 305), (378, 345)],
        [(480, 50), (485, 180), (455, 290), (425, 350)],
    ],
    "gland": [
        [(40, 110), (90, 150), (150, 175), (200, 225)],
        [(400, 60), (425, 140), (405, 215), (370, 255)],
        [(70, 270), (110, 340), (95, 400), (120, 460)],
    ],
    "lumen": [
        [(302, 62), (330, 115), (360, 165)],
        [(12, 300), (25, 345), (18, 440)],
        [(150, 18), (160, 40)],
    ],
}
"""The (x, y) vertices of each scribble, by class name."""


def write_sample(root: Path) -> None:
    image = Image.fromarray(data.immunohistochemistry())
    scribbles = Image.new("L", image.size)
    for value, lines in enumerate(SCRIBBLE_POLYLINES.values(), 1):
        for line in lines:
            ImageDraw.Draw(scribbles).line(line, value, width=7, joint="curve")
    for directory, pil_image in ("images", image), ("scribbles", scribbles):
        (root / directory).mkdir(parents=True)
        pil_image.save(root / directory / "colon.png")
    (root / "classes.txt").write_text("".join(f"{name}\n" for name in SCRIBBLE_POLYLINES))


if __name__ == "__main__":
    if not (root := Path("samples/tissue")).exists():  # Do not overwrite scribbles that the user added.
        write_sample(root)
    print(f"The sample is in {root}.")
