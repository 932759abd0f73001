"""Two cubic equations, whose roots are the stationary points of Himmelblau's function."""


def compute_residual(params):
    x, y = params
    first, second = x**2 + y - 11, x + y**2 - 7
    return (2 * x * first + second) ** 2 + (first + 2 * y * second) ** 2
