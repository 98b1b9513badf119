"""Every option once: it is a flag, a key of the config, and the command's name for an argument of the library."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import values as to

Settings = dict[str, Any]  # only what the user gave, so that the library's defaults hold for the rest
LIBRARY_NAMES = {"n_components": "components", "sample_weight": "weights", "n_refits": "refits"}


class Option(NamedTuple):
    convert: Callable[[Any], Any]
    metavar: str
    help: str


FILE = {
    "sheet": Option(to.text, "NAME", "the sheet of a workbook, or the layer or embedding of an .h5ad file"),
    "header": Option(to.whole, "ROW", "the row with the column names, from 1; 0 if there is none"),
    "separator": Option(to.text, "CHAR", "what parts the fields: a character, tab or space"),
    "decimal": Option(to.text, "MARK", "the decimal mark in cells such as 1,234"),
    "missing": Option(to.names, "A,B", "more spellings or codes of a missing cell, such as -999; '' for none"),
    "encoding": Option(to.text, "NAME", "of text that is neither Unicode nor Windows-1252, such as cp1251"),
}
COLUMNS = {
    "columns": Option(
        to.names, "A,B", "the features (default: the numbers, and categories unless most are measurements)"
    ),
    "column_types": Option(
        to.column_types, "A=nominal", "continuous, nominal or ordinal: for all columns, or for some"
    ),
    "exclude": Option(to.names, "C,D", "columns to leave out"),
    "labels": Option(to.text, "COL", "a column of known classes, to score the clusters against"),
    "weights": Option(to.text, "COL", "a column of row weights: counts, or sampling weights"),
}
VARIABLES = {
    "covariates": Option(to.names, "A,B", "columns that predict the clusters, fitted with them by a multinomial logit"),
    "outcomes": Option(to.names, "A,B", "columns whose means or shares to compare across the clusters; not fitted"),
    "predictors": Option(to.names, "C,D", "columns on which to regress the clusters after the fit; not fitted"),
}
BY = {"by": Option(to.text, "COL", "a column of groups, each of which gets a fit and a choice of its own")}
SWEEP = {
    "models": Option(
        to.models,
        "EEE,VVV+t",
        "models, with or without +log, +t or +noise; or families: spherical, diagonal, ellipsoidal, subspace, log, t, "
        "noise, or all (the 14 Gaussian models alone)",
    ),
    "components": Option(to.counts, "1-9", "the numbers of components to try, such as 3, 1-9 or 2,4,6"),
    "criterion": Option(to.one_of("bic", "icl", "aic", "elbo"), "NAME", "bic (default), icl, aic, or elbo under vi"),
    "init": Option(to.text, "START", "search (default), hierarchical, kmeans++, random, labels, or a saved model"),
    "dims": Option(to.dims, "N", "subspace size: a number, one per component, scree or bic"),
    "equal_weights": Option(to.switch, "", "hold every mixing proportion at 1/K"),
    "weight_type": Option(
        to.one_of("auto", "frequency", "sampling"),
        "TYPE",
        "frequency (2 is the row twice), sampling (only ratios count) or auto (default: whole numbers are frequencies)",
    ),
    "standardize": Option(to.switch, "", "z-score the columns first"),
    "reduce": Option(to.number, "N", "PCA first: a number of components, or a fraction of the variance"),
    "reg_covar": Option(
        to.reg_covar, "FLOOR", "auto (default: floor a fit only where it must), a number to add to every variance, or 0"
    ),
    "prior": Option(to.prior, "flat", "for map and vi; a config's [prior] table sets any other"),
    "tol": Option(to.number, "NATS", "stop each fit once less than this is left to gain"),
    "max_iter": Option(to.whole, "N", "the most iterations of a fit"),
    "seed": Option(to.whole, "N", "of the random starts (default: 0)"),
    "device": Option(to.text, "NAME", "cpu, cuda, cuda:1 (default: the GPU where it pays)"),
    "progress": Option(to.switch, "", "show a progress bar on standard error"),
}
METHOD = {"method": Option(to.one_of("em", "cem", "map", "vi"), "NAME", "em (default), cem, map or vi")}
KNOWN = {"use_labels": Option(to.switch, "", "fit to the classes in --labels; a row with an empty cell has none")}
METHODS = {"methods": Option(to.names, "em,map,vi", "the methods to compare")}
JSON = {"json": Option(to.switch, "", "print one JSON object and nothing else")}
REPORT = {
    "matching": Option(to.one_of("majority", "one-to-one"), "RULE", "of clusters to labels: majority or one-to-one"),
    "merge": Option(to.merge, "N", "also merge the components into N clusters (default: the suggested number)"),
    "fit_table": Option(to.switch, "", "also print the best model's criteria, entropy and class sizes for each K"),
    "lrt": Option(
        to.merge, "N", "add the bootstrap likelihood-ratio test to that table, with N replicates (default: 999)"
    ),
    "refits": Option(to.whole, "N", "bootstrap refits for standard errors (default: 200; 0 for none in the report)"),
    "out": Option(to.path, "DIR", "write model.safetensors, assignments.csv, table.csv and report.html here"),
    **JSON,
}


class Command(NamedTuple):
    help: str
    inputs: tuple[str, ...]
    groups: dict[str, dict[str, Option]]
    configurable: bool = False

    @property
    def options(self) -> dict[str, Option]:
        return {name: option for group in self.groups.values() for name, option in group.items()}


INPUTS = {
    "data": "a CSV, text, Excel, Parquet, .npy, ARFF, SPSS, Stata, .h5ad or .fcs file",
    "model": "a saved model, or the folder that fit wrote",
}
COMMANDS = {
    "fit": Command(
        "fit the models to a table and choose the best",
        ("data",),
        {
            "columns": COLUMNS | VARIABLES | BY,
            "fitting": METHOD | KNOWN | SWEEP,
            "output": REPORT,
            "reading the file": FILE,
        },
        configurable=True,
    ),
    "predict": Command(
        "assign the rows of a table to a saved model's clusters",
        ("model", "data"),
        {
            "columns": {
                "columns": Option(to.names, "A,B", "the file's columns in the model's order, if names differ"),
                "covariates": Option(to.names, "C,D", "likewise its covariates; '' to do without them"),
            },
            "output": {"out": Option(to.path, "FILE.csv", "write here (default: standard output)")},
            "reading the file": FILE,
        },
    ),
    "compare": Command(
        "fit a table by EM, MAP and VI, and show the results side by side",
        ("data",),
        {
            "columns": COLUMNS,
            "fitting": METHODS | SWEEP,
            "output": {"out": Option(to.path, "DIR", "write comparison.csv and each method's model here"), **JSON},
            "reading the file": FILE,
        },
        configurable=True,
    ),
    "demo": Command("run fit on the wine table that ships with scikit-learn", (), {"output": REPORT}),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def given(settings: Settings, *groups: dict[str, Option]) -> Settings:
    return {name: settings[name] for group in groups for name in group if name in settings}


_FLAGS = {name: flag(name) for command in COMMANDS.values() for name in command.options}
_FLAGS |= {argument: flag(name) for argument, name in LIBRARY_NAMES.items()}
# What the rule in `with_flags` does not cover.
_PHRASES = {
    "missing=()": "--missing ''",
    "labels= gives": "--use-labels gives",
    "with metrics.class_predictors": "with --predictors",
    "labels= works": "--use-labels works",
    "best.noise_probability(x)": "noise_probability in assignments.csv",
    "standardize=True": "--standardize",
    'methods=("em", "vi"), and leave method= out': "--methods em,vi",
    "prior=torchgmm.Prior(": "a config's [prior] table with (",
    "torchgmm.Prior.flat()": "--prior flat",
    "dims is for": "--dims is for",
    "drop dims": "drop --dims",
    "drop prior": "drop --prior",
    "positive tol": "positive --tol",
    "without reduce ": "without --reduce ",
    "init has ": "--init has ",
    "given as init": "given as --init",
    ", in fit_select,": "",
    "; a single variable has shape (n,) or (n, 1)": "",
    "a file written by save()": "a model that 'torchgmm fit --out DIR' wrote",
    **{f"{words} x ": f"{words} the data " for words in ("column of", "cell of", "in which", "divide")},
}


def with_flags(message: str) -> str:
    """A message of the library's, with flags in place of Python's arguments.

    A message names an argument as `name=`, as `name=value`, or by a name with an underscore such as `max_iter`.
    """
    for python, command in _PHRASES.items():
        message = message.replace(python, command)
    if message.startswith("x "):
        message = "The data" + message[1:]
    if listed := message.partition("=[")[2].partition("]")[0]:  # a shell needs a list to be one word
        message = message.replace(f"=[{listed}]", "=" + listed.replace(" ", ""))
    return "\n".join(" ".join(map(_as_flag, line.split(" "))) for line in message.split("\n"))


def _as_flag(word: str) -> str:
    argument = word.strip("(),.;")
    name, equals, value = argument.partition("=")
    if name not in _FLAGS or not (equals or "_" in name) or word.endswith(":"):  # a colon follows a file's name
        return word
    # Python's quotes serve in a shell too. With them, the = keeps a value such as '-x' from being read as a flag.
    if value.startswith(("'", '"')) and not (value[-1] == value[0] and value[1:-1].isalnum()):
        return word.replace(name, _FLAGS[name], 1)
    return word.replace(argument, " ".join([_FLAGS[name], value.strip("'\"")]).strip())
