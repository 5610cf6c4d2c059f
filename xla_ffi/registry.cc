// Every kernel, declared once. Registration on both platforms, dtype dispatch, `jax_ops.kernels()` and the
// error for an unsupported dtype all read this list.
#include "xla_ffi/detection/boxes/box_iou.h"
#include "xla_ffi/detection/heads/head.h"
#include "xla_ffi/detection/masks/masks.h"
#include "xla_ffi/detection/nms/nms.h"
#include "xla_ffi/detection/nms/soft_nms.h"
#include "xla_ffi/detection/targets/assignment.h"
#include "xla_ffi/detection/targets/targets.h"
#include "xla_ffi/detection/targets/task_aligned.h"
#include "xla_ffi/elementwise/arithmetic.h"
#include "xla_ffi/elementwise/cast.h"
#include "xla_ffi/kernel.h"
#include "xla_ffi/layers/norm.h"
#include "xla_ffi/layers/row_conv.h"
#include "xla_ffi/quantization/quantize.h"
#include "xla_ffi/sampling/perspective/perspective.h"
#include "xla_ffi/sampling/points/points.h"
#include "xla_ffi/sampling/roi_align/roi_align.h"
#include "xla_ffi/strided/as_strided.h"

namespace jo {

std::vector<Kernel> Registry() {
  return {
      Declare<CastHandler>("cast", AllTypes()),
      Declare<CastManyHandler>("cast_many", LeafTypes()),
      Declare<quantize::Handler>("quantize", quantize::SourceTypes()),
      Declare<quantize::AmaxHandler>("quantize_amax", quantize::SourceTypes()),
      Declare<ArithmeticHandler<Operation::kAdd>>("add", AllTypes()),
      Declare<ArithmeticHandler<Operation::kSubtract>>("subtract", AllTypes()),
      Declare<ArithmeticHandler<Operation::kMultiply>>("multiply", AllTypes()),
      Declare<ArithmeticHandler<Operation::kDivide>>("divide", AllTypes()),
      Declare<GradientHandler>("arithmetic_grad", InexactTypes()),
      Declare<StridedCopyHandler>("as_strided", AllTypes()),
      Declare<OverlapAddHandler>("as_strided_add", AllTypes()),
      Declare<BoxIouHandler>("box_iou", BoxTypes()),
      Declare<BoxIouGradHandler>("box_iou_grad", BoxTypes()),
      Declare<NmsHandler<false>>("nms", FloatTypes()),
      Declare<NmsHandler<true>>("nms_from_iou", FloatTypes()),
      Declare<SoftNmsHandler>("soft_nms", FloatTypes()),
      Declare<HeadHandler<MulticlassNmsOperands>>("multiclass_nms", FloatTypes()),
      Declare<HeadHandler<RetinaNetOperands>>("retinanet_detection_output", FloatTypes()),
      Declare<HeadHandler<ProposalOperands>>("generate_proposals", FloatTypes()),
      Declare<MatchHandler>("match_boxes", BoxTypes()),
      Declare<SampleHandler>("sample_matches", Types<int32_t>()),
      Declare<RpnTargetsHandler>("rpn_target_assign", BoxTypes()),
      Declare<AssignmentHandler>("linear_sum_assignment", CostTypes()),
      Declare<TaskAlignedHandler>("task_aligned_assign", FloatTypes()),
      Declare<RegionHandler<RoiAlignOp<false>, RoiAlignParams>>("roi_align", MapTypes()),
      Declare<RegionHandler<RoiAlignOp<false>, RoiGradFeaturesParams>>("roi_align_grad_features", FloatTypes()),
      Declare<RegionHandler<RoiAlignOp<false>, RoiGradRoisParams>>("roi_align_grad_rois", FloatTypes()),
      Declare<RegionHandler<RoiAlignOp<true>, RotatedRoiParams>>("rotated_roi_align", MapTypes()),
      Declare<RegionHandler<RoiAlignOp<true>, RotatedGradFeaturesParams>>("rotated_roi_align_grad_features",
                                                                          FloatTypes()),
      Declare<RegionHandler<RoiAlignOp<true>, RotatedGradRoisParams>>("rotated_roi_align_grad_rois", FloatTypes()),
      Declare<RegionHandler<PerspectiveOp, PerspectiveParams>>("roi_perspective_transform", FloatTypes()),
      Declare<RegionHandler<PerspectiveOp, PerspectiveGradFeaturesParams>>("roi_perspective_transform_grad_features",
                                                                           FloatTypes()),
      Declare<RegionHandler<PerspectiveOp, PerspectiveGradQuadsParams>>("roi_perspective_transform_grad_quads",
                                                                        FloatTypes()),
      Declare<points::SampleHandler>("sample_points", MapTypes()),
      Declare<points::GradMapHandler>("sample_points_grad_map", FloatTypes()),
      Declare<points::GradPointsHandler>("sample_points_grad_points", FloatTypes()),
      Declare<masks::PasteHandler>("paste_masks", BoxTypes()),
      Declare<masks::AssembleHandler>("assemble_masks", BoxTypes()),
      Declare<masks::CropHandler>("crop_masks", masks::BitmapTypes()),
      Declare<RowConvHandler<false>>("row_conv", FloatTypes()),
      Declare<RowConvHandler<true>>("row_conv_grad", FloatTypes()),
      Declare<PassHandler<MomentsPass>>("resnet_unit_moments", FloatTypes()),
      Declare<PassHandler<NormalizePass>>("resnet_unit", FloatTypes()),
      Declare<PassHandler<ConstantsGradientPass>>("resnet_unit_grad_constants", FloatTypes()),
      Declare<PassHandler<InputsGradientPass>>("resnet_unit_grad_inputs", FloatTypes()),
  };
}

}  // namespace jo
