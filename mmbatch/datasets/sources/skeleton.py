"""The model's keypoints, with their flip pairs and sigmas, in the forms that mmpose takes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmbatch.datasets.sources.data_file import DataFile
from mmbatch.datasets.sources.names import NameIndex, did_you_mean, listed, name_key
from mmbatch.errors import InputError

DEFAULT_SIGMA = 0.05
#: This many numbered keypoints, such as tail1 and tail2, may all lie on the body's midline.
_MAX_NUMBERED = 16
_OTHER_SIDE = {'left': 'right', 'right': 'left', 'l': 'r', 'r': 'l'}
# Words end at a separator, before a capital as in leftEye or LEye, and around a number.
_WORD_END = re.compile(
    r'[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)'
)
_KEYPOINT_COLOR, _LINK_COLOR = [255, 128, 0], [96, 96, 255]


def keypoint_names(dataset_info: Mapping[str, Any]) -> list[str]:
    """Return the keypoints' names in a ``dataset_info`` of mmpose, which may be empty."""
    return [str(keypoint['name']) for keypoint in _numbered(dataset_info, 'keypoint_info')]


def _numbered(dataset_info: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    """Return a table's entries in the order of their numbers, which a saved config loses."""
    table = dataset_info.get(key, {})
    return [table[number] for number in sorted(table, key=int)]


class Skeleton:
    """The keypoints that the model learns.

    Args:
        names: The keypoints, in the model's order.
        data: The data file, whose ``flip_pairs`` and ``sigmas`` come first.
        config: The config's skeleton, as mmpose's ``dataset_info``, or {}. A keypoint whose name is
            there takes its sigma, weight, colour and links from it.

    Attributes:
        flip_indices: For each keypoint, the one that it becomes in a mirrored image.
        has_flip_pairs: Whether those are known: they are given, or follow from the names.
        unpaired: The keypoints that seem to name a side, but whose other side is not known.
        is_configs: Whether these are the config's keypoints, in its order.
    """

    def __init__(self, names: Sequence[str], data: DataFile, config: Mapping[str, Any]) -> None:
        self.names, self._config, self._index = tuple(names), config, NameIndex(names)
        known = NameIndex(keypoint_names(config))
        self._in_config = [known.find(name) for name in names]
        self.is_configs = self._in_config == list(range(len(known.names)))
        self.sigmas = self._sigmas(data.sigmas)
        self.flip_indices = list(range(len(names)))
        self.unpaired: list[str] = []
        if data.flip_pairs is None:
            self._pair_by_name()
        for pair in data.flip_pairs or ():
            first, second = (self._position(name, 'flip_pairs') for name in pair)
            if not self._pair(first, second):
                raise InputError(f'flip_pairs has {pair}, but one of those is in another pair.')
        is_paired = self.flip_indices != list(range(len(names))) and not self.unpaired
        self.has_flip_pairs = data.flip_pairs is not None or is_paired

    def dataset_info(self) -> dict[str, Any]:
        """Return the plain values that a dataset of mmpose takes as its ``metainfo``."""
        keypoints = {}
        for number, (name, known) in enumerate(zip(self.names, self._known(), strict=True)):
            other = self.flip_indices[number]
            keypoints[number] = {
                'name': name,
                'id': number,
                'color': list(known.get('color', _KEYPOINT_COLOR)),
                'type': known.get('type', ''),
                'swap': '' if other == number else self.names[other],
            }
        links: dict[int, dict[str, Any]] = {}
        for link in _numbered(self._config, 'skeleton_info'):
            if min(ends := [self._index.find(name) for name in link['link']]) >= 0:
                links[len(links)] = {
                    'link': tuple(self.names[end] for end in ends),
                    'id': len(links),
                    'color': list(link.get('color', _LINK_COLOR)),
                }
        return {
            'dataset_name': self._config['dataset_name'] if self.is_configs else 'sources',
            'keypoint_info': keypoints,
            'skeleton_info': links,
            'joint_weights': self._config_values('joint_weights', 1.0),
            'sigmas': list(self.sigmas),
        }

    def metainfo(self) -> dict[str, Any]:
        """Return what mmpose's ``parse_pose_metainfo`` makes of ``dataset_info``."""
        info = self.dataset_info()
        keypoints, links = info['keypoint_info'].values(), info['skeleton_info'].values()
        ids = {name: number for number, name in enumerate(self.names)}
        return {
            'dataset_name': info['dataset_name'],
            'num_keypoints': len(keypoints),
            'keypoint_id2name': dict(enumerate(self.names)),
            'keypoint_name2id': ids,
            'upper_body_ids': [one['id'] for one in keypoints if one['type'] == 'upper'],
            'lower_body_ids': [one['id'] for one in keypoints if one['type'] == 'lower'],
            'flip_indices': list(self.flip_indices),
            'flip_pairs': [(ids[one['swap']], one['id']) for one in keypoints if one['swap']],
            'keypoint_colors': np.array([one['color'] for one in keypoints], np.uint8),
            'num_skeleton_links': len(links),
            'skeleton_links': [tuple(ids[name] for name in link['link']) for link in links],
            'skeleton_link_colors': np.array([link['color'] for link in links], np.uint8),
            'dataset_keypoint_weights': np.array(info['joint_weights'], np.float32),
            'sigmas': np.array(info['sigmas'], np.float32),
        }

    def _known(self) -> list[Mapping[str, Any]]:
        """Return the config's entry for each keypoint, or {} where it has none."""
        entries = [*_numbered(self._config, 'keypoint_info'), {}]
        return [entries[position] for position in self._in_config]

    def _config_values(self, key: str, default: float) -> list[float]:
        values = self._config.get(key, ())  # Several of mmpose's skeletons have no sigmas.
        return [float(values[i]) if 0 <= i < len(values) else default for i in self._in_config]

    def _sigmas(self, given: float | list[float] | dict[str, float] | None) -> list[float]:
        if isinstance(given, float):
            return [given] * len(self.names)
        if isinstance(given, list):
            if len(given) != len(self.names):
                raise InputError(
                    f'sigmas has {len(given)} values, but there are {len(self.names)} keypoints: '
                    f'{listed(self.names)}. Give one for each, or give them by name.'
                )
            return given
        sigmas = self._config_values('sigmas', DEFAULT_SIGMA)
        for name, sigma in (given or {}).items():
            sigmas[self._position(name, 'sigmas')] = sigma
        return sigmas

    def _pair_by_name(self) -> None:
        """Pair the keypoints that the config pairs, and then those that differ in their side."""
        for number, known in enumerate(self._known()):
            if known.get('swap') and (other := self._index.find(known['swap'])) >= 0:
                self._pair(number, other)
        by_words = {_words(name): number for number, name in enumerate(self.names)}
        for words, number in by_words.items():
            mirrored = tuple(_OTHER_SIDE.get(word, word) for word in words)
            if mirrored == words or self.flip_indices[number] != number:
                continue
            if mirrored not in by_words or not self._pair(number, by_words[mirrored]):
                self.unpaired.append(self.names[number])
        # Names such as lwrist and rwrist, or LF and RF, are likely pairs, but 'lip' and 'rip' not.
        single = {name_key(n): n for i, n in enumerate(self.names) if self.flip_indices[i] == i}
        for key, name in single.items():
            others = [key[:at] + 'r' + key[at + 1 :] for at, char in enumerate(key) if char == 'l']
            if any(one != key and one in single for one in (*others, key.replace('left', 'right'))):
                self.unpaired.append(name)
        # The landmarks face-0 to face-67 have sides too, which only a config can tell.
        new = [name for name in single.values() if self._in_config[self._index.find(name)] < 0]
        if len(numbered := [name for name in new if name[-1].isdigit()]) > _MAX_NUMBERED:
            self.unpaired += numbered

    def _pair(self, first: int, second: int) -> bool:
        """Pair two keypoints, unless one has another partner. Return whether they are paired."""
        if not {self.flip_indices[first], self.flip_indices[second]} <= {first, second}:
            return False
        self.flip_indices[first], self.flip_indices[second] = second, first
        return True

    def _position(self, name: str, key: str) -> int:
        if (position := self._index.find(name)) < 0:
            raise InputError(
                f'{key} names {name!r}, which is not a keypoint.{did_you_mean(name, self.names)} '
                f'The keypoints are {listed(self.names, 30)}.'
            )
        return position


def _words(name: str) -> tuple[str, ...]:
    return tuple(name_key(word) for word in _WORD_END.split(name) if word)
