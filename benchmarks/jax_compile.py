"""CPU seconds to trace and compile one JAX layer's gradients, by recipe and against MXFP8.

Recipes take turns, so that a busy moment slows them alike, and each is given its median.
"""

import statistics
import time

import jax
import jax.numpy as jnp

import fp8kit as fp8
import fp8kit.jax

ROUNDS = 3
SHAPES = (48, 32), (1024, 1024)  # tokens, width
RECIPES = {
    "mxfp8": fp8.Recipe.of("mxfp8"),
    "nvfp4, the preset": fp8.Recipe.of("nvfp4"),
    "nvfp4 blocks alone": fp8.Recipe("nvfp4", "nvfp4", "nvfp4"),
    "mxfp4 blocks alone": fp8.Recipe("mxfp4", "mxfp4", "mxfp4"),
}


def seconds(recipe: fp8.Recipe, tokens: int, width: int) -> float:
    dot = fp8kit.jax.dot_general(recipe)

    def loss(x: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.square(dot(x, weight, (((1,), (0,)), ((), ())))).sum()

    operands = (jax.ShapeDtypeStruct((rows, width), jnp.float32) for rows in (tokens, width))
    jax.clear_caches()
    start = time.process_time()
    jax.jit(jax.grad(loss, (0, 1))).lower(*operands).compile()
    return time.process_time() - start


def main() -> None:
    seconds(RECIPES["mxfp8"], *SHAPES[0])  # starts the compiler
    print("| Tokens, width | Recipe | CPU seconds | Against MXFP8 |\n|---|---|---|---|")
    for shape in SHAPES:
        rounds = [{name: seconds(x, *shape) for name, x in RECIPES.items()} for _ in range(ROUNDS)]
        medians = {name: statistics.median(each[name] for each in rounds) for name in RECIPES}
        for name, median in medians.items():
            ratio = median / medians["mxfp8"]
            print(f"| {shape[0]}, {shape[1]} | {name} | {median:.2f} | {ratio:.1f} |")


if __name__ == "__main__":
    main()
