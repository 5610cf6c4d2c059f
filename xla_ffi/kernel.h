// Turns a handler into an XLA custom call that dispatches on the dtype of operand 0.
//
// A handler is a struct with `template <typename T> static void Run(const Context&, const Call&)`. One whose kernel
// takes its types at run time derives from `Untyped` and leaves out the template.
#pragma once

#include <string>
#include <vector>

#include "xla_ffi/call.h"
#include "xla_ffi/context.h"

namespace jo {

struct Kernel {
  std::string_view name;
  std::vector<std::string_view> dtypes;
  XLA_FFI_Handler* handler;
};

#ifdef JO_BUILD
inline constexpr std::string_view kErrorPrefix = "jax_ops.";
#else
inline constexpr std::string_view kErrorPrefix;
#endif

struct Untyped {};

template <typename Handler, typename T>
void RunAs(const Context& context, const Call& call) {
  if constexpr (std::is_base_of_v<Untyped, Handler>) {
    Handler::Run(context, call);
  } else {
    Handler::template Run<T>(context, call);
  }
}

template <typename Handler, typename... Ts>
void Dispatch(const Context& context, const Call& call) {
  const ffi::DataType type = call.InputType(0);
  if (((type == DtypeOf<Ts>::value.id && (RunAs<Handler, Ts>(context, call), true)) || ...)) return;
  throw std::invalid_argument(("operand 0 must be one of:" + ... + (" " + std::string(DtypeOf<Ts>::value.name))));
}

// A handler may join a CUDA graph, unless it derives from this. One that synchronises or allocates must.
struct NotCapturable {};

// Binds `dispatch` to XLA's calling convention. All handlers share one instance, as XLA's templates compile slowly.
template <typename Device>
const ffi::Ffi* BindHandler(std::string_view name, void (*dispatch)(const Context&, const Call&), bool capturable) {
  const auto run = [name, dispatch](Device device, ffi::RemainingArgs operands, ffi::RemainingRets results,
                                    ffi::Dictionary attributes) {
    const auto fail = [&](ffi::ErrorCode code, const char* what) {
      return ffi::Error(code, std::string(kErrorPrefix).append(name).append(": ").append(what));
    };
    try {
      const Call call(operands, results, attributes);
      if (call.empty()) return ffi::Error::Success();
      const Context context(device, call);
      for (size_t i = 0; i < results.size(); ++i) {
        const ffi::AnyBuffer result = call.OutputBuffer(i);  // whose size counts a byte for each 4-bit element
        context.WillFill(result.untyped_data(), result.size_bytes() / (result.element_type() == ffi::F4E2M1FN ? 2 : 1));
      }
      dispatch(context, call);
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return fail(ffi::ErrorCode::kInvalidArgument, error.what());
    } catch (const std::exception& error) {
      return fail(ffi::ErrorCode::kInternal, error.what());
    } catch (...) {
      return fail(ffi::ErrorCode::kInternal, "it threw something that is not a std::exception");
    }
  };
  auto binding = ffi::Ffi::Bind().Ctx<XlaContext>().RemainingArgs().RemainingRets().Attrs();
  if (!capturable) return binding.To(run).release();
  return binding.To(run, {ffi::Traits::kCmdBufferCompatible}).release();
}

// Call this only once for each handler.
template <typename Handler, typename... Ts>
Kernel Declare(std::string_view name, Types<Ts...>) {
  static const ffi::Ffi* const bound =
      BindHandler<XlaDevice>(name, Dispatch<Handler, Ts...>, !std::is_base_of_v<NotCapturable, Handler>);
  return {name, {DtypeOf<Ts>::value.name...}, [](XLA_FFI_CallFrame* frame) { return bound->Call(frame); }};
}

std::vector<Kernel> Registry();

}  // namespace jo
