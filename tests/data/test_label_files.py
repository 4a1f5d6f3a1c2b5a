import pytest

import athena
from athena import AthenaError
from tests.data.support import get_label_names, get_levels, write_images


@pytest.fixture
def load_table(tmp_path):
    write_images(tmp_path, "img/1.png", "img/2.png", "img/3.png")

    def load(text, split="train"):
        (tmp_path / "labels.csv").write_bytes(text.encode())
        return athena.load_data(tmp_path, split)

    return load


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nimg/1.png,dog\nimg/2.png,cat\n",
        "\ufeffsep=;\r\nImages;\r\n\r\nLabel ; File Name\r\ndog;img\\1.png\r\n;\r\ncat ;img\\2.png;;\r\n",
        'id\tpath\tclass\n7\t"img/1.png"\tdog\n8\t"img/2.png"\t"cat"',
        '"file";"label"\n"img/1.png";"dog"\n"img/2.png";"cat"\n',
        "file,label\nimg/1.png,\uff44og\u00a0\nimg/2.png,cat\n",
        "img/1.png, dog\nimg/2.png, cat\n",
        "image_name,target\n1,dog\n2.png,cat\n",
        "file,class_id,class_name\nimg/1.png,52002,dog\nimg/2.png,7,cat\n",
        "file,class_index,class_name\nimg/1.png,1,dog\nimg/2.png,0,cat\n",
        'file,label,note\nimg/1.png,dog,"two\nlines, with, commas"\nimg/2.png,cat\n',
        "file,label,split\nimg/1.png,dog,Train\nimg/3.png,cow,val\nimg/2.png,cat,training\n",
        "file,label,is_valid\nimg/1.png,dog,False\nimg/3.png,cow,True\nimg/2.png,cat,False\n",
        "file,label,set\nimg/1.png,dog,A\nimg/2.png,cat,B\n",
    ],
)
def test_label_file_variants_give_the_same_data(load_table, text):
    data = load_table(text)
    assert (data.classes, data.labels.tolist(), get_levels(data)) == (["cat", "dog"], [1, 0], [1, 2])


def test_split_column_prefers_test_rows_to_validation_rows(load_table):
    text = "file,label,split\nimg/1.png,a,train\nimg/2.png,a,val\nimg/3.png,a,test\n"
    assert get_levels(load_table(text, "test")) == [3]


def test_split_directories_in_paths_divide_the_rows(load_table, tmp_path):
    write_images(tmp_path, "train/a.png", "test/a.png")
    assert get_levels(load_table("file,label\ntrain/a.png,x\ntest/a.png,y\n", "test")) == [2]


def test_class_indices_stay_indices(load_table):
    assert load_table("file,class_index\nimg/1.png,7.0\nimg/2.png,3\n").labels.tolist() == [7, 3]


@pytest.mark.parametrize("names", [["1,000", "1"], ["1.000", "1"], ["x\u00b2", "x2"], ["1.0", "1.5"], ["a, b", "a"]])
def test_distinct_labels_stay_distinct(load_table, names):
    assert get_label_names(load_table('file,label\nimg/1.png,"{}"\nimg/2.png,"{}"\n'.format(*names))) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\nimg/1.png,\n", "line 2: the label is empty"),
        ("file,label\nimg/9.png,cat\n", r"9\.png \(line 2\)"),
        ("file,label\nimg/1.png,cat\nimg/1.png,dog\n", "line 3.*both"),
        ("file,label\nimg/1.png,cat\nimg/2.png,Cat.\n", "line 3.*one way"),
        ("file,label\nimg/1.png,cat\0\n", "control character"),
        ('file,label,note\nimg/1.png,a,\nimg/2.png,b,"blurry\nimg/3.png,a,\n', "line 3.*quote"),
        ('file,label,note\nimg/1.png,a,"wide\nimg/2.png,b,5"\nimg/3.png,a,\n', "line 2.*quote"),
        ('id,label,note\n1,a,"wide\n2,b,5"\n3,a,\n', "line 2.*quote"),
        ("file,label\nimg/1.png,a\nimg/2.png,Smith, John\n", "line 3: expected 2 cells"),
        ("file,label,note\nimg/1.png,a,\nimg/2.png,1,000,\nimg/3.png,a,\n", "line 3: expected 3 cells"),
        ('file,class_index\nimg/1.png,"1,000"\n', "line 2.*without separators"),
        ("file,class_id,class_name\nimg/1.png,134,crane\nimg/2.png,517,crane\n", "line 3.*both the ids"),
        ("file,label,split\nimg/1.png,a,train\nimg/2.png,a,\n", "line 3: split must be"),
        ("file,width,species\nimg/1.png,3,a\n", "no label column"),
        ("file,split\nimg/1.png,train\n", "no label column"),
        ("file,label,split\nimg/1.png,,train\nimg/2.png,,test\n", "line 2: the label is empty"),
        ("file,label\n", "lists no images"),
        ("", "must be a .npz file, or a CSV"),
    ],
)
def test_malformed_label_file_is_an_error_that_names_the_cause(load_table, text, message):
    with pytest.raises(AthenaError, match=message):
        load_table(text)


def test_id_that_fits_two_files_is_an_error(load_table, tmp_path):
    write_images(tmp_path, "other/1.png")
    with pytest.raises(AthenaError, match="line 2: 1 could be"):
        load_table("id,label\n1,cat\n")
