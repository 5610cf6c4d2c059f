// Every kernel, declared once. Registration on both platforms, dtype dispatch, `jax_ops.kernels()` and the
// error for an unsupported dtype all read this list.
#include "xla_ffi/detection/box_iou.h"
#include "xla_ffi/detection/nms.h"
#include "xla_ffi/detection/roi_align.h"
#include "xla_ffi/kernel.h"

namespace jo {

std::vector<Kernel> Registry() {
  return {
      Declare<BoxIouHandler>("box_iou", BoxTypes()),
      Declare<NmsHandler>("nms", FloatTypes()),
      Declare<RoiPoolHandler>("roi_align", FloatTypes()),
      Declare<RoiSpreadHandler>("roi_align_grad_features", FloatTypes()),
      Declare<RoiEdgesHandler>("roi_align_grad_rois", FloatTypes()),
  };
}

}  // namespace jo
