"""The table of symbolics for a GPU."""

import torch

from ort_strategy.ops.registry import Symbolics
from ort_strategy.passes.lowering import TUNED_IN_TORCH

aten = torch.ops.aten

cuda = Symbolics()

cuda.keep_in_torch(
    {
        TUNED_IN_TORCH: [
            *(
                getattr(aten, f"_scaled_dot_product_{kind}_attention{part}").default
                for kind in ("flash", "efficient", "cudnn")
                for part in ("", "_backward")
            ),
            # Their built-in symbolics write out every score, or every product.
            aten._scaled_dot_product_flash_attention_for_cpu.default,
            aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
            aten.addbmm.default,
            aten.baddbmm.default,
            aten.addmv.default,
            aten.mv.default,
            aten.cudnn_batch_norm.default,
            aten.cudnn_batch_norm_backward.default,
            aten.native_dropout.default,
        ]
    }
)
