import bz2
import gzip
import itertools
import json
import lzma

import pytest

from jaxevo.problems import from_hyperedges, hypergraph, hypergraph_files, read_hypergraph
from tests.problems.influence_reference import list_hyperedges

HYPEREDGES = [[1, 2, 3], [3, 10]]
PAIRS = [[11, 12], [12, 13], [13, 14], [11, 14]]
INCIDENCES = [{"edge": f"e{i}", "node": x} for i, nodes in enumerate(HYPEREDGES) for x in nodes]


def format_pairs(template):
    return "".join(template.format(*pair, i=i) + "\n" for i, pair in enumerate(PAIRS))


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, suffix=".txt", **options):
        path = tmp_path / f"my gräph{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list_hyperedges(read_hypergraph(path, **options))

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        "[[1, 2, 3], [3, 10]]",
        "\ufeff\r\n[[1,2,3],\r\n[3,10]]\r\n",
        "1 2 3\n3 10",
        "\ufeff# a note, 0.5\r\n\r\n1\t2\t3\r\n  3 10 # 0.5\r\n",
        "1,2,3\r3,10,\r,,\r",
        "1, 2 3#note\n10;3;3\n",
        '"1","2","3"\n"3","10",""\n',
        "1 2 3\n3 10 {}\n",
        "1 2\t3,3\n3 10\n",
        "\ufeff1 2 3\n\ufeff3 10\n",
    ],
)
def test_files_as_people_save_them(read, text):
    assert read(text) == [[1, 2, 3], [3, 10]]


def test_a_spreadsheets_cell_may_contain_spaces(read):
    expected = [["Boston", "New York"], ["Boston", "Rio de Janeiro"]]
    assert read("New York, Boston # a note\nBoston,Rio de Janeiro \n", ".csv") == expected
    assert read("New York\tBoston\nBoston\tRio de Janeiro\n", ".TSV") == expected
    assert read("1 2\n2 3\n", ".csv") == [[1, 2], [2, 3]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("007 7\n7 1e5\n", [["007", "7"], ["1e5", "7"]]),
        (f"{10**30} {10**30 + 1}\n", [[10**30, 10**30 + 1]]),
        ('[["7", 7, "007"]]', [[7, "007", "7"]]),
        ('Zoë,"New York, NY",C#\n', [["C#", "New York, NY", "Zoë"]]),
        ('a b "0.5"\n', [["0.5", "a", "b"]]),
        ("10.0.0.1 10.0.0.2 10.0.0.3\n", [["10.0.0.1", "10.0.0.2", "10.0.0.3"]]),
        ("1.1 1.10\n", [["1.1", "1.10"]]),
        ("NA null nan\n", [["NA", "nan", "null"]]),
        ('1 "NA" "->"\n', [["->", "1", "NA"]]),
        ("(R)-lactate NAD(+)\n", [["(R)-lactate", "NAD(+)"]]),
        ("Zoe\u0308 a\nZo\u00eb b\n", [["Zoë", "a"], ["Zoë", "b"]]),
    ],
)
def test_ids_stay_as_written(read, text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "1 2 0.5\n",
        "1 2\n2,3,1.0\n",
        "1 2 1e-3\n",
        "1.0 2.0 .5\n",
        "1\t2\t1,5\n",
        "1 2 {'weight': 3}\n",
        "1;2;0,5\n",
        "1 2 3 0.5\n",
        "ann bob 3\nbob cy 12\n",
        "1 2 1\n2 3 1\n3 4 2\n4 5 1\n",
        "[[1, 2, 0.5]]",
        '[[1, 2, {"weight": 3}]]',
    ],
)
def test_weighted_edges_are_refused_as_such(read, text):
    with pytest.raises(ValueError, match="weighted edge"):
        read(text)


@pytest.mark.parametrize(
    "triples",
    [
        [[1, 2, 3]],
        [list(triple) for triple in itertools.combinations(range(6), 3)],
        [[node, node + 20, 100 + node % 2] for node in range(20)],
        [["a", "b", "c"], ["b", "c", "d"]],
    ],
)
def test_three_uniform_hypergraphs_load(read, triples):
    assert read("\n".join(" ".join(map(str, triple)) for triple in triples)) == triples


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no hyperedges"),
        ("# nothing\n\n", "no hyperedges"),
        ("[[]]", "no hyperedges"),
        ("[[1, 2]", "JSON list of lists"),
        pytest.param("[" * 100_000, "JSON list of lists", id="deep"),
        ('{"edges": 3}', "but found 3"),
        ("[1, 2]", "hyperedge 1 is 1"),
        ('["ab"]', "hyperedge 1 is 'ab'"),
        ("[[1], [true]]", "hyperedge 2 has True"),
        ("[[null]]", "has None"),
        ("1 2".encode("utf-16"), "UTF-8"),
        ("1 2".encode("utf-16-le"), "UTF-8"),
        ("Source,Target\nann,bob\n", "line 1 looks like a header"),
        ("\nu v\n1 2\n2 3\n", "line 2 looks like a header"),
        ("source,target,weight\n1,2,3\n", "line 1 looks like a header"),
        ("a b\nb 3.0\n", "line 2 contains 3.0"),
        ("[[1.0, 2]]", "hyperedge 1 has 1.0"),
        ("// exported\n1 2", "line 1 contains //"),
        ("New York,Boston\n", "line 1 mixes the separators"),
        ('a "b\n', "line 1 contains .* stray"),
        ("(1, 2, 3)\n(3, 4)\n", "line 1 contains .* stray"),
        ("a b\n“New York” b\n", "line 2 contains .* stray"),
        ("1 -> 2\n", "line 1 contains ->"),
        ("e1: 1 2 3\n", "line 1 contains e1:"),
        ("1,2,3\n3,4,NA\n", "line 2 contains NA"),
        ("1,#N/A,3\n", "line 1 has a cell that starts with #"),
        (",0,1\n0,5,6\n1,6,7\n", "line 1 looks like a header"),
        ("1|2|3\n3|4\n", "no line has two nodes"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(read, content, cause):
    with pytest.raises(ValueError, match=rf"my gräph\.txt: .*{cause}"):
        read(content)


def test_a_missing_file_or_a_directory_cannot_be_read(tmp_path):
    for path in (tmp_path / "missing.json", tmp_path):
        with pytest.raises(ValueError, match="cannot be read"):
            read_hypergraph(path)


def test_size_and_membership_limits_are_enforced(read, monkeypatch):
    monkeypatch.setattr(hypergraph, "MAX_MEMBERSHIPS", 4)
    monkeypatch.setattr(hypergraph_files, "MAX_FILE_BYTES", 100)
    assert read("1 2\n3 4") == read("[[1, 2], [3, 4]]") == [[1, 2], [3, 4]]
    for text in ("1 2\n3 4 5", "1 2 3 4 5 6 7", json.dumps([[1, 2], [3, 4, 5]])):
        with pytest.raises(ValueError, match="more memberships than the limit of 4"):
            read(text)
    with pytest.raises(ValueError, match="more memberships"):
        from_hyperedges([itertools.count()])
    with pytest.raises(ValueError, match="larger than the limit"):
        read("1 2" + " " * 100)
    with pytest.raises(ValueError, match="larger than the limit"):
        read(gzip.compress(b"1 2" + b" " * 1000), ".gz")
    pair = [{"edge": 0, "node": 1}, {"edge": 0, "node": 2}]
    assert read(json.dumps({"a": 1, "b": 2, "incidences": pair})) == [[1, 2]]  # five commas


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (gzip.compress(b"1 2 3\n3 10\n", mtime=0), ".txt.gz"),
        (bz2.compress(b"1;2;3\n3;10;\n"), ".csv.bz2"),
        (lzma.compress(b"[[1, 2, 3], [3, 10]]"), ".json.XZ"),
        ("% a comment\n2 10\n1 2 3\n%\n3 10\n", ".hgr"),
        ("%% a comment\n1 2 3\n3 10\n", ".edges"),
        ("1.0e+00 2.0e+00 3.0e+00\n3.0e+00 1.0e+01\n", ".txt"),
        ("1,2.0,3.0\n3,10.0,\n", ".csv"),
        ("sep=|\n1|2|3\n3|10\n", ".csv"),
        ('"1" , "2" , "3"\n3, 10\n', ".csv"),
        (json.dumps({"incidences": INCIDENCES[::2] + INCIDENCES[1::2], "nodes": []}), ".hif"),
        ('{"0": [1, 2, 3], "1": [3, 10]}', ".json"),
        ('{"name": "toy", "nodes": [1, 2, 3, 10], "hyperedges": [[1, 2, 3], [3, 10]]}', ".json"),
        ('{"node-data": {}, "edge-dict": {"0": [1, 2, 3], "1": [3, 10]}}', ".json"),
    ],
    ids=itertools.count(),
)
def test_other_formats_give_the_same_hypergraph(read, content, suffix):
    assert read(content, suffix) == HYPEREDGES


def test_graph_formats_give_pairs(read):
    links = [{"source": source, "target": target} for source, target in PAIRS]
    assert read(json.dumps({"directed": False, "nodes": [], "links": links})) == PAIRS
    banner = "%%MatrixMarket matrix coordinate pattern symmetric\n14 14 4\n"
    assert sorted(read(banner + format_pairs("{1} {0}"), ".mtx")) == sorted(PAIRS)


def test_a_table_has_one_separator(read):
    expected = [["Lima, PE", "Oslo, NO"], ["Oslo, NO", "Rome; IT"]]
    text = "Lima, PE\tOslo, NO\nOslo, NO\tRome; IT\n"
    assert read(text, ".tsv") == read(text, separator="\t") == expected
    assert read("a;b,c\nc,A1#2\n", ".csv") == [["a;b", "c"], ["A1#2", "c"]]
    assert read('"a\nb",c\nc,"#""d"""\n', ".csv") == [["a\nb", "c"], ['#"d"', "c"]]


@pytest.mark.parametrize(
    ("text", "suffix", "options"),
    [
        ("city,twin\n" + format_pairs("{},{}"), ".csv", {"header": True}),
        ("0,1\n" + format_pairs("{},{}"), ".csv", {"header": True}),
        ("14 4\n" + format_pairs("{} {}"), ".txt", {"header": True}),
        (format_pairs("{} {} 16500000{i}0"), ".txt", {"skip_columns": [-1]}),
        (format_pairs("{} {} 2021-03-1{i}"), ".txt", {"skip_columns": [3]}),
        (format_pairs("{} {} 1"), ".txt", {"skip_columns": [3]}),
        (format_pairs("{} {} 0.{i}5"), ".txt", {"skip_columns": [3]}),
        (format_pairs("{},{},friend"), ".csv", {"skip_columns": [3]}),
        ("% sym posweighted\n" + format_pairs("{} {} 2{i}"), ".txt", {"skip_columns": [3]}),
        (format_pairs("{i},{},{}"), ".csv", {"skip_columns": [1]}),
        (format_pairs("e{i} {} {}"), ".txt", {"skip_columns": [1]}),
        (",0,1\n" + format_pairs("{i},{},{}"), ".csv", {"header": True, "skip_columns": [1]}),
        (
            "Source,Target,Score\n" + format_pairs("{},{},2{i}"),
            ".csv",
            {"header": True, "skip_columns": [3]},
        ),
        (
            "group_id,member\n" + format_pairs("{i},{0}") + format_pairs("{i},{1}"),
            ".csv",
            {"header": True, "edge_column": 1},
        ),
        ("% bip\n" + format_pairs("{0} {i}\n{1} {i}"), ".txt", {"edge_column": 2}),
        (format_pairs("{}|{}"), ".txt", {"separator": "|"}),
    ],
    ids=itertools.count(),
)
def test_an_ambiguous_file_needs_each_option_that_the_error_names(read, text, suffix, options):
    given = {}
    for name, value in options.items():
        with pytest.raises(ValueError, match=f"set {name}"):
            read(text, suffix, **given)
        given[name] = value
    assert read(text, suffix, **given) == PAIRS


def test_options_can_declare_that_everything_is_a_node(read):
    assert read("a,b\nc,d\n", ".csv", header=False) == [["a", "b"], ["c", "d"]]
    assert read("5 6 1\n6 7 1\n7 8 1\n", skip_columns=[]) == [[1, 5, 6], [1, 6, 7], [1, 7, 8]]


@pytest.mark.parametrize(
    ("content", "suffix", "cause"),
    [
        ("*vertices 2\n*arcs\n1 2\n", ".net", "Pajek"),
        ("c a comment\np sp 2 1\na 1 2 7\n", ".gr", "DIMACS"),
        ("graph [\n node [\n id 0\n ]\n]\n", ".gml", "GML"),
        ("digraph G {\n a -> b\n}\n", ".dot", "Graphviz"),
        ('<?xml version="1.0"?>\n<graphml/>\n', ".graphml", "XML"),
        ("%%MatrixMarket matrix coordinate pattern general\n2 3 1\n1 2\n", ".mtx", "'general'"),
        ("%%MatrixMarket matrix coordinate real symmetric\n2 2 1\n2 1 .5\n", ".mtx", "weights"),
        ("1 2 1\n9 1 2\n", ".hgr", "declares weights"),
        ("3 3\n1 2\n2 3\n", ".hgr", "declares 3 hyperedges, but 2 follow"),
        ("1 2\n1 3\n", ".hgr", "nodes 1 to 2"),
        (gzip.compress(b"1 2\n" * 99)[:-9], ".gz", "cannot be read"),
        ("1 2\n", ".gz", "cannot be read"),
        ('{"a": [1, 2], "a": [3, 4]}', ".json", "more than once"),
        ('{"source": [1, 2], "target": [2, 3]}', ".json", "column titles"),
        ('{"1": [2, 3], "2": [1], "3": [1]}', ".json", "adjacency list"),
        ('{"incidences": [{"edge": 1, "node": 1, "weight": 2}]}', ".json", "has a weight"),
        ('{"incidences": [{"edge": 1}]}', ".json", "incidence 1"),
        ('{"network-type": "directed", "incidences": []}', ".json", "declares a directed"),
        ("a,b,c\nc,d,None\n", ".csv", "line 2 contains None"),
        ("4 5 6\n6 7 -1\n", ".txt", "-1 looks like padding"),
        ("4 5 6\n6 7 0\n", ".txt", "0 looks like padding"),
        ("0 1 1\n1 0 0\n1 0 0\n", ".txt", "matrix of 0 and 1"),
        ("3 7 8 9\n2 9 10\n2 7 10\n", ".txt", "size of each hyperedge"),
        ('7,"[1, 2]"\n8,"[2, 3]"\n', ".csv", "looks like a list"),
        ("Lima, PE;Oslo, NO\nOslo, NO;Rome, IT\n", ".csv", "set separator"),
        ("Lima, PE\tOslo, NO\n", ".txt", "set separator"),
        ('a,"b\nc,d\n', ".csv", "not valid CSV"),
        ("jax #gpu\n", ".txt", "starts with #"),
        ("a b\n#jax #gpu\n", ".txt", "line 2 has a cell that starts with #"),
        ('1,2\n2,"1,500"\n', ".csv", "plain digits"),
        ("1,2\n2,1.23457E+11\n", ".csv", "a float"),
    ],
    ids=itertools.count(),
)
def test_a_file_that_would_be_misread_is_refused(read, content, suffix, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, suffix)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1 2", {"header": 1}),
        ("1 2", {"separator": "::"}),
        ("1 2", {"skip_columns": 3}),
        ("1 2", {"edge_column": 0}),
        ("[[1, 2]]", {"header": True}),
    ],
)
def test_an_invalid_option_is_named(read, text, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        read(text, **options)
