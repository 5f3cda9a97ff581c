"""The weight formats, by name. To add one, describe it in a file here and list it below."""

from .floats import BF16, F16, F32
from .fp8 import FP8_BLOCK, FP8_ROW
from .int8 import INT8
from .int8_groups import INT8_GROUPS
from .iq2 import IQ2_S, IQ2_XS, IQ2_XXS
from .iq3 import IQ3_S, IQ3_XXS
from .iq4 import IQ4_NL, IQ4_XS
from .mxfp4 import MXFP4, MXFP4_APART
from .q2_k import Q2_K
from .q3_k import Q3_K
from .q4 import Q4_0, Q4_1
from .q4_k import Q4_K, Q5_K
from .q5 import Q5_0, Q5_1
from .q6_k import Q6_K
from .q8_0 import Q8_0
from .record import WeightFormat
from .w4a16 import W4A16

__all__ = ["FLOAT_FORMATS", "INT8", "WEIGHT_FORMATS", "WeightFormat"]

FLOAT_FORMATS = {format.dtype: format for format in (F32, F16, BF16)}
WEIGHT_FORMATS = {
    format.name: format
    for format in (
        *(INT8, F32, F16, BF16),
        *(Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS),
        *(IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S),
        *(MXFP4_APART, FP8_ROW, FP8_BLOCK, *W4A16, *INT8_GROUPS),
    )
}
