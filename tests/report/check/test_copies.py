import cv2

from mmbatch.report.check.copies import Originals, thumbnail


def thumbnails(paths):
    return {str(path): thumbnail(cv2.imread(str(path))) for path in paths}


def test_of_a_fixed_cameras_photos_only_real_copies_are_found(real_data, tmp_path):
    held_out = sorted(real_data.glob('chess/valid/*.jpg'))
    planted = {}
    changes = [(1, 50, cv2.INTER_AREA), (0.4, 75, cv2.INTER_LINEAR), (1.3, 90, cv2.INTER_CUBIC)]
    for number, original in enumerate(held_out[:12]):
        factor, quality, method = changes[number % 3]
        image = cv2.imread(str(original))
        scale = [round(side * factor) for side in image.shape[1::-1]]
        copy = str(tmp_path / f'{number}.jpg')
        resized = cv2.resize(image, scale, interpolation=method)
        cv2.imwrite(copy, resized, [cv2.IMWRITE_JPEG_QUALITY, quality])
        planted[copy] = str(original)
    training = thumbnails([*real_data.glob('chess/train/*.jpg'), *planted])
    assert dict(Originals(thumbnails(held_out)).find_copies(training)) == planted
