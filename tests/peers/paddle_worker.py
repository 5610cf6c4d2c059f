"""Runs PaddlePaddle's operators by name, for `Paddle` in `peer.py`: a line of JSON in, a line of JSON out.

It runs in Paddle's own environment, so it has to suit Python 3.8 and cannot import the rest of the tests. Operators are
put straight into a static graph, which works alike in 1.8 and 2.6, and reaches those with no Python function left.
"""

import json
import os
import sys
import traceback

import numpy as np


def send(stream, message):
    def encode(x):
        return {"dtype": x.dtype.name, "shape": x.shape, "values": x.ravel().tolist()}

    print(json.dumps(message, default=encode), file=stream, flush=True)


def receive(line):
    def decode(x):
        return np.array(x["values"], x["dtype"]).reshape(x["shape"]) if "dtype" in x else x

    return json.loads(line, object_hook=decode)


def run(fluid, op, inputs, outputs, attributes):
    program, feed, place = fluid.Program(), {}, fluid.CPUPlace()
    block = program.global_block()

    def variable(x):
        ragged = isinstance(x, dict)
        array = np.concatenate(x["ragged"]) if ragged else x
        name = f"input{len(feed)}"
        feed[name] = fluid.create_lod_tensor(array, [[len(rows) for rows in x["ragged"]]], place) if ragged else array
        return block.create_var(name=name, shape=array.shape, dtype=array.dtype, lod_level=int(ragged))

    block.append_op(
        type=op,
        inputs={slot: [variable(x) for x in (xs if isinstance(xs, list) else [xs])] for slot, xs in inputs.items()},
        outputs={slot: block.create_var(name=slot) for slot in outputs},
        attrs=attributes,
    )
    results = fluid.Executor(place).run(program, feed, outputs, return_numpy=False, scope=fluid.core.Scope())
    return [np.array(x) if x._is_initialized() else np.zeros(x.shape(), np.float32) for x in results]


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what Paddle prints must not pass for a reply

    import paddle

    if paddle.__version__.startswith("1."):
        from paddle import fluid
    else:
        from paddle import base as fluid

        paddle.enable_static()

    send(replies, {"result": paddle.__version__})
    for line in sys.stdin:
        try:
            send(replies, {"result": run(fluid, **receive(line))})
        except Exception:
            send(replies, {"error": traceback.format_exc()})


if __name__ == "__main__":
    main()
