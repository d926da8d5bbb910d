import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmbatch.datasets.sources.data_file import read_data_file
from mmbatch.errors import InputError

CLEAN = """\
classes: [cat, dog]
sources:
  shop: {train: shop/train.json, share: 3, annotates: all}
  empty: {train: rooms, background: true, share: 0.5, rename: {Doggo: dog, shadow: null}}
"""
BY_HAND = """\
---
# Our data
Classes:
- "cat"
- “dog”

sources :
    shop:   # the first
        Train: .\\shop\\train.json
        share: "3"
        annotates: ALL
    empty:
        train: ./rooms/
        background: Yes
        share: 5e-1
        rename:
            Doggo: dog
            shadow: ~
"""


def read(folder, text, encoding='utf-8'):
    (folder / 'data.yaml').write_bytes(text.encode(encoding))
    return read_data_file(folder / 'data.yaml')


def test_paths_are_relative_to_the_data_file(tmp_path):
    assert read(tmp_path, CLEAN).to_dict() == {
        'classes': ['cat', 'dog'],
        'sources': {
            'shop': {'train': f'{tmp_path}/shop/train.json', 'share': 3, 'annotates': 'all'},
            'empty': {
                'train': f'{tmp_path}/rooms',
                'share': 0.5,
                'rename': {'Doggo': 'dog', 'shadow': None},
                'background': True,
            },
        },
    }


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
def test_a_file_as_people_type_it_equals_the_clean_one(tmp_path, encoding):
    assert read(tmp_path, BY_HAND.replace('\n', '\r\n'), encoding) == read(tmp_path, CLEAN)


def test_a_name_that_looks_like_another_value_stays_as_typed(tmp_path):
    text = 'classes: [no, on, 007, 1.10, 1e3, 12:30, 2024-01-02, "null"]\nsources: {a: x}'
    names = ['no', 'on', '007', '1.10', '1e3', '12:30', '2024-01-02', 'null']
    assert read(tmp_path, text).classes == names


def test_sources_may_share_keys_by_an_anchor(tmp_path):
    data = read(tmp_path, 'sources:\n  a: &a {path: a, share: 2}\n  b: {<<: *a, path: b}')
    assert (data.sources['b'].path, data.sources['b'].share) == (f'{tmp_path}/b', 2)


def test_the_content_as_a_dict_or_json_is_the_same_from_any_folder(tmp_path, monkeypatch):
    more = """\
  zoo: {path: zoo, test: null, images: {train: photos}, share: 0, annotates: []}
keypoints: {0: port, 1: starboard}
flip_pairs: []
sigmas: {port: 0.1}
balance: {0: 0, 90: repeat-factor}
"""
    data = read(tmp_path, CLEAN + more)
    monkeypatch.chdir('/')
    assert read_data_file(data.to_dict()) == data == read_data_file(json.dumps(data.to_dict()))
    assert data.balance == {0: 0, 90: 'repeat_factor'}


@pytest.mark.parametrize(
    ('path', 'name'), [('zoo', 'zoo'), ('zoo/data.yaml', 'zoo'), ('zoo/2024.json', 'data')]
)
def test_a_single_export_is_one_source(tmp_path, path, name):
    (tmp_path / 'zoo').mkdir()
    (tmp_path / 'zoo/data.yaml').write_text('train: images\nnames: [cat]')
    (tmp_path / 'zoo/2024.json').write_text('{}')
    content = {'sources': {name: {'path': str(tmp_path / path)}}}
    assert read_data_file(tmp_path / path).to_dict() == content


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('', 'is empty, but must be a mapping'),
        ('sources: [a, b]', 'one indented line for each source'),
        ('clases: [a]\nsources: {a: x}', "unknown key 'clases'. Did you mean 'classes'"),
        ('sources:\nshop: {train: x}', 'indent it under "sources:"'),
        ('sources: {a: {train: x, valid: y}}', "source 'a' has the unknown key 'valid'.*'val'"),
        ('sources: {a: {train: x, share:3}}', 'space after the colon'),
        ('sources:\n  a: x\n  a: y', "Line 3 of .*'a' is set twice"),
        ('sources:\n\ta: x', 'Line 2 of .*not with tabs'),
        ('sources: {a: x}\nbalance:\xa01\nsigmas: 0.1', 'non-breaking spaces'),
        ('sources: {a: {share: 1}}', 'names no data'),
        ('sources: {a: {train: [x, y]}}', 'add a source for each'),
        ('sources: {a: {train: x, share: 30%}}', "share of source 'a' is '30%'"),
        ('sources: {a: {train: x, share: -1}}', 'at least 0'),
        ('sources: {a: {train: x, background: maybe}}', 'true or false'),
        ('sources: {a: {train: x, rename: {Doggo: }}}', "gives 'Doggo' no new name"),
        ('sources: {1: x}', 'not a number'),
        ('classes: cat, dog\nsources: {a: x}', r'such as \[cat, dog\]'),
        ('classes: [cat, cat]\nsources: {a: x}', "'cat' more than once"),
        ('flip_pairs: [a, b]\nsources: {a: x}', 'a list of pairs'),
        ('sigmas: [26, 25]\nsources: {a: x}', 'below 1'),
        ('balance: yes\nsources: {a: x}', 'from 0 to 1'),
        ('sources: !!python/object/apply:os.getcwd []', r'sources is \[\]'),
        ('- ' * 1000, 'recursion'),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_file_in_a_legacy_encoding_is_refused(tmp_path):
    with pytest.raises(InputError, match='UTF-8'):
        read(tmp_path, CLEAN.replace('cat', 'café'), 'cp1252')


@given(st.data())
def test_any_edit_gives_a_result_or_an_input_error(tmp_path_factory, data):
    text, pieces = CLEAN + 'sigmas: 0.1\nbalance: 1', [*'[]{}:,&*!?-\n\0', '!!int ', 'null', '<<: ']
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(text)))
        rest = text[at + data.draw(st.integers(0, 9)) :]
        text = text[:at] + data.draw(st.sampled_from(pieces)) + rest
    with suppress(InputError):
        result = read(tmp_path_factory.getbasetemp(), text)
        assert read_data_file(result.to_dict()) == result
