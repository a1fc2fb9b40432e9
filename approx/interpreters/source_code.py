"""Operations as Python expressions, in NumPy and SciPy, in torch or in JAX."""

import ast
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

type Library = Literal["numpy", "torch", "jax"]

ARRAY_MODULES: dict[Library, str] = {"numpy": "np", "torch": "torch", "jax": "jnp"}
IMPORTS = {
    "math": "import math",
    "jax": "import jax",
    "jnp": "import jax.numpy as jnp",
    "jsp": "import jax.scipy as jsp",
    "np": "import numpy as np",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "special": "from scipy import special",
}
"""By the name that each one binds, in sorted order."""
OPERATORS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "power": "{0} ** {1}",
    "negative": "-{0}",
    "absolute": "abs({0})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_not": "~{0}",
    "remainder": "{0} % {1}",
}
SCALAR_FUNCTIONS = {"log": "math.log", "sqrt": "math.sqrt", "gammaln": "math.lgamma"}
"""For Python numbers, such as the length of an axis."""

_COMMON_NAMES = (
    *("floor", "ceil", "trunc", "sign", "sqrt", "exp", "exp2", "expm1", "hypot", "logaddexp"),
    *("log", "log1p", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh", "sinc"),
    *("maximum", "minimum", "isnan", "isinf", "isfinite"),
)
_COMMON_SPECIAL_NAMES = (
    *("erfcx", "ndtr", "log_ndtr", "ndtri", "xlog1py", "zeta", "gammainc", "gammaincc"),
    *("i0", "i1", "i0e", "i1e", "polygamma"),
)
_SCIPY_NAMES = ("gamma", "erfcinv", "betainc", "betaln", "iv", "ive", "kv", "kve", "jv", "yv")
FUNCTIONS: dict[Library, dict[str, str]] = {
    "numpy": {
        **{name: f"np.{name}" for name in (*_COMMON_NAMES, "rint", "cbrt")},
        **{name: f"special.{name}" for name in (*_COMMON_SPECIAL_NAMES, *_SCIPY_NAMES)},
        **{name: f"special.{name}" for name in ("gammaln", "digamma", "xlogy", "logit")},
        **{name: f"special.{name}" for name in ("erf", "erfc", "erfinv")},
        "select": "np.where",
        "sigmoid": "special.expit",
        "log_sigmoid": "special.log_expit",
    },
    "torch": {
        **{name: f"torch.{name}" for name in (*_COMMON_NAMES, "erf", "erfc", "erfinv")},
        **{name: f"torch.{name}" for name in ("digamma", "xlogy", "logit", "sigmoid")},
        **{name: f"torch.special.{name}" for name in _COMMON_SPECIAL_NAMES},
        "rint": "torch.round",
        "gammaln": "torch.lgamma",
        "select": "torch.where",
        "log_sigmoid": "F.logsigmoid",
    },
    "jax": {
        **{name: f"jnp.{name}" for name in (*_COMMON_NAMES, "rint", "cbrt")},
        **{name: f"jsp.special.{name}" for name in (*_COMMON_SPECIAL_NAMES, "gamma", "betaln")},
        **{name: f"jsp.special.{name}" for name in ("gammaln", "digamma", "xlogy", "logit")},
        **{name: f"jsp.special.{name}" for name in ("erf", "erfc", "erfinv", "erfcinv", "betainc")},
        **{name: f"jax.nn.{name}" for name in ("sigmoid", "log_sigmoid")},
        "select": "jnp.where",
    },
}
"""The elementwise functions. A composite that is missing here is written as its definition."""
TEMPLATES: dict[Library, dict[str, str]] = {
    "numpy": {
        "softplus": "np.logaddexp(0, {0})",
        "stop_gradient": "{0}",
        "cast": "np.asarray({0}, {attribute})",
        "array": "np.array({attribute})",
        "one_hot": "{0} == np.arange({1})",
        "reduce_max": "{0}.max({axes})",
        "reduce_min": "{0}.min({axes})",
        "logsumexp": "special.logsumexp({0}, {axes})",
        "softmax": "special.softmax({0}, {axis})",
        "log_softmax": "special.log_softmax({0}, {axis})",
        "logcumsumexp": "np.logaddexp.accumulate({0}, {axis})",
        "sort": "np.sort({0}, {axis})",
        "take_along_axis": "np.take_along_axis({0}, {1}, {axis})",
        "concatenate": "np.concatenate([{operands}], {axis})",
        "transpose": "{0}.transpose({attribute})",
    },
    "torch": {
        # F.softplus returns x itself above 20, which has only nine correct digits.
        "softplus": "-F.logsigmoid(-{0})",
        "stop_gradient": "{0}.detach()",
        "cast": "{0}.to({attribute})",
        "array": "torch.tensor({attribute}, dtype=torch.float64)",
        "one_hot": "{0} == torch.arange({1}, device={0}.device)",
        "reduce_max": "{0}.amax({axes})",
        "reduce_min": "{0}.amin({axes})",
        "logsumexp": "torch.logsumexp({0}, {axes})",
        "softmax": "{0}.softmax({axis})",
        "log_softmax": "{0}.log_softmax({axis})",
        "logcumsumexp": "{0}.logcumsumexp({axis})",
        "sort": "{0}.sort({axis}).values",
        "take_along_axis": "torch.take_along_dim({0}, {1}, {axis})",
        "concatenate": "torch.cat([{operands}], {axis})",
        "transpose": "{0}.permute({attribute})",
    },
}
TEMPLATES["jax"] = {
    **{op: template.replace("np.", "jnp.") for op, template in TEMPLATES["numpy"].items()},
    "softplus": "jax.nn.softplus({0})",
    "stop_gradient": "jax.lax.stop_gradient({0})",
    "logsumexp": "jax.nn.logsumexp({0}, {axes})",
    "softmax": "jax.nn.softmax({0}, {axis})",
    "log_softmax": "jax.nn.log_softmax({0}, {axis})",
}
_COMMON_TEMPLATES = {
    **{f"reduce_{name}": f"{{0}}.{name}({{axes}})" for name in ("sum", "prod", "all", "any")},
    "mean": "{0}.mean({axes})",
    "cumsum": "{0}.cumsum({axis})",
    "size": "{0}.shape[{attribute}]",
    "index": "{0}[{key}]",
    "dot": "{0} @ {1}",
}
NAMED_CONSTANTS = {
    "math.pi": math.pi,
    "math.log(2)": math.log(2),
    "math.log(10)": math.log(10),
    "math.sqrt(2)": math.sqrt(2),
    "math.log(2 * math.pi) / 2": math.log(2 * math.pi) / 2,
}
STRING_LITERAL = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
TENSOR_ONLY_OPS = ("logaddexp", "hypot", "arctan2")
"""torch takes no Python number for them."""


class SourceText(str):
    """An expression, which `repr` does not quote."""

    __repr__ = str.__str__


def can_format(op: str, library: Library) -> bool:
    tables = OPERATORS, FUNCTIONS[library], TEMPLATES[library], _COMMON_TEMPLATES
    return any(op in table for table in tables)


def format_number(value: Fraction | float) -> str:
    if isinstance(value, float):
        return "math.nan" if math.isnan(value) else "-" * (value < 0) + "math.inf"
    if value.denominator == 1 and abs(value) < 10**6:
        return str(value.numerator)
    is_short = max(abs(value.numerator), value.denominator) < 10**6
    if is_short and len(repr(float(value))) > len(str(value)) + 2:
        return f"{value.numerator} / {value.denominator}"
    for text, known in NAMED_CONSTANTS.items():
        # A constant that is itself a float is the user's, and keeps its exact value.
        if abs(abs(float(value)) - known) <= math.ulp(known) * (float(value) != value):
            return "-" * (value < 0) + text
    return repr(float(value))


def format_operation(
    op: str, operands: Sequence[str], is_array: Sequence[bool], attribute: object, library: Library
) -> str:
    """The expression for one operation.

    Parameters
    ----------
    operands, is_array
        The expression for each operand, and whether it is an array and not a Python number.
    attribute
        The static argument: a tuple of axes, which a reduction keeps, or None for all of them;
        the items of an index, as text; or a dtype, as text.

    Examples
    --------
    >>> tidy_expression(format_operation("reduce_max", ["a + b"], [True], (-1,), "torch"))
    '(a + b).amax(-1, keepdim=True)'
    """
    enclosed = [f"({operand})" for operand in operands]
    if op in OPERATORS:
        return OPERATORS[op].format(*enclosed)
    is_scalar = bool(operands) and not any(is_array)
    if is_scalar and op in SCALAR_FUNCTIONS:
        return f"{SCALAR_FUNCTIONS[op]}({operands[0]})"
    if library == "torch" and op in ("maximum", "minimum") and sum(is_array) == 1:
        array, bound = enclosed if is_array[0] else enclosed[::-1]
        return f"{array}.clamp({'min' if op == 'maximum' else 'max'}={bound})"
    if library == "torch" and (is_scalar or op in TENSOR_ONLY_OPS):
        enclosed = [
            text if is_tensor else f"torch.tensor({text}, dtype=torch.float64)"
            for text, is_tensor in zip(enclosed, is_array, strict=True)
        ]
    if op in FUNCTIONS[library]:
        call = f"{FUNCTIONS[library][op]}({', '.join(enclosed)})"
        # Under `jax.jit`, even a constant has no Python value.
        return f"float({call})" if is_scalar and library != "jax" else call
    items = attribute if isinstance(attribute, tuple) else ()
    axis = items[0] if len(items) == 1 else attribute
    keepdims = "keepdim=True" if library == "torch" else "keepdims=True"
    all_axes = f"tuple(range({enclosed[0]}.ndim))" if op == "logsumexp" else ""
    return (TEMPLATES[library] | _COMMON_TEMPLATES)[op].format(
        *enclosed,
        operands=", ".join(enclosed),
        attribute=attribute,
        axis=axis,
        axes=all_axes if attribute is None else f"{axis}, {keepdims}",
        key=", ".join(map(str, items)),
    )


def tidy_expression(expression: str) -> str:
    """Without redundant parentheses, and spaced and quoted as Black and Ruff do it."""
    parts = STRING_LITERAL.split(ast.unparse(ast.parse(expression, mode="eval")))
    parts[::2] = map(_tidy_numbers, parts[::2])
    parts[1::2] = (text if '"' in text else f'"{text[1:-1]}"' for text in parts[1::2])
    return "".join(parts)


def _tidy_numbers(code: str) -> str:
    text = re.sub(r"(?<=\de)\+", "", code)
    return re.sub(r"(?<![\w.)\]])([\w.]+) \*\* (-?[\w.]+)(?![\w.(\[])", r"\1**\2", text)


def format_imports(source: str) -> str:
    """The import statements that `source` needs."""
    names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    lines = [line + "\n" * (name == "math") for name, line in IMPORTS.items() if name in names]
    return "\n".join(lines).strip()
