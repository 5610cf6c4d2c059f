"""The functions in `saved/format-1-*.jaxops`. Running this file with jax_ops 0.1.0 wrote those, with three JAXes."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as jo

FOLDER = Path(__file__).with_name("saved")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    x: jax.Array
    scale: float = dataclasses.field(metadata={"static": True})


def with_gradient(rule):
    """The identity, whose cotangent goes through `rule`."""
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    return function


def symbolic(x, key):
    rows = jnp.concatenate([jo.row_conv(x, np.float32([[1, 2], [3, 4]])), x[:1]])
    noise = jax.random.normal(key, (2, 2), jnp.bfloat16)
    return {
        "loss": (rows**3).sum(),
        "std": x.std(),
        "rows": rows,
        "solved": jnp.linalg.solve(noise + 9 * jnp.eye(2), x[0]),
        "key": jax.random.fold_in(key, 1),
    }


def sharded(x, unused):
    mesh = Mesh(jax.devices("cpu"), "batch")
    x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("batch")))
    return jax.shard_map(lambda x: jax.lax.psum(x**2, "batch"), mesh=mesh, in_specs=P("batch"), out_specs=P())(x)


def effectful(x):
    """JAX records an effect for a custom call that is said to have side effects."""
    call = jax.ffi.ffi_call(
        "lapack_spotrf_ffi",
        (jax.ShapeDtypeStruct((1, 1), x.dtype), jax.ShapeDtypeStruct((), np.int32)),
        has_side_effect=True,
    )
    return call(x, uplo=np.uint8(ord("L")))[0]


def reversal(v, z):
    return with_gradient(jnp.negative)(v[0]) * v[1] ** 2 * abs(z * jax.lax.stop_gradient(z + v[1]))


def clipped(v):
    return with_gradient(lambda cotangent: jnp.clip(cotangent, -1, 1))(v**3)


def scaled(layer):
    return layer.x * layer.scale


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*b, 2"), np.float32)
    version = jax.__version__
    programs = {
        f"symbolic-{version}": (symbolic, (rows, jax.random.key(0, impl="rbg")), {"order": 1}),
        f"sharded-{version}": (sharded, (jnp.ones(8), 1.0), {"order": 1}),
        f"effectful-{version}": (effectful, (jnp.ones((1, 1)),), {"order": 0, "platforms": ["cpu"]}),
        "reversal": (reversal, (jnp.ones(2), 1j), {}),
        "clipped": (clipped, (jnp.ones(2),), {}),
        "scaled": (scaled, (Layer(jnp.ones(2), 2.0),), {"order": 1}),
    }
    for name, (function, examples, options) in programs.items():
        if not (path := FOLDER / f"format-1-{name}.jaxops").exists():
            jo.export_program(function, *examples, **options).save(path)


if __name__ == "__main__":
    main()
