"""Find every set of joint angles at which a six-joint arm has a given hand pose.

python examples/inverse_kinematics.py

The arm has a spherical wrist, so a pose within its reach has eight solutions: the shoulder is left
or right, the elbow up or down, and the wrist flipped or not. The search is told none of this.
"""

import jax.numpy as jnp
import numpy as np

import jaxevo

# Denavit-Hartenberg parameters of each link: its offset and its length in meters, and its twist.
LINKS = [
    (0.40, 0.00, np.pi / 2),
    (0.00, 0.45, 0.0),
    (0.15, 0.02, -np.pi / 2),
    (0.42, 0.00, np.pi / 2),
    (0.00, 0.00, -np.pi / 2),
    (0.10, 0.00, 0.0),
]
DEMONSTRATED_ANGLES = (0.5, 0.6, -0.4, 0.9, 1.1, -0.7)  # They only define the target pose.


def compute_pose(angles):
    """The hand's three axes and its position, as the rows of a 4 × 3 array."""
    x, y, z = jnp.eye(3)
    position = jnp.zeros(3)
    for angle, (offset, length, twist) in zip(angles, LINKS, strict=True):
        x, y = jnp.cos(angle) * x + jnp.sin(angle) * y, jnp.cos(angle) * y - jnp.sin(angle) * x
        position += offset * z + length * x
        y, z = jnp.cos(twist) * y + jnp.sin(twist) * z, jnp.cos(twist) * z - jnp.sin(twist) * y
    return jnp.stack([x, y, z, position])


def compute_pose_error(angles, target):
    """The squared error, in which an axis counts as a lever of 30 cm."""
    weights = jnp.array([0.3, 0.3, 0.3, 1.0])
    return jnp.sum((weights[:, None] * (compute_pose(angles) - target)) ** 2)


def main(evaluations=200_000, key=0):
    target = compute_pose(jnp.array(DEMONSTRATED_ANGLES))
    result = jaxevo.minimize(
        compute_pose_error,
        jnp.zeros(6),
        jaxevo.niching(lower=-np.pi, upper=np.pi),
        key=key,
        evaluations=evaluations,
        args=(target,),
    )
    print(f"{len(result.solutions)} solutions, in degrees:")
    for angles, error in zip(np.degrees(result.solutions), np.sqrt(result.scores), strict=True):
        print(*(f"{angle:7.1f}" for angle in angles), f"  error {error:.0e} m")
    return result


if __name__ == "__main__":
    main()
