"""Ordinary JAX programs, on which `accelerate` must be no slower and no bigger than stock JAX."""

from benchmarks.zoo import attention, distances, feedforward, recurrent, transformers

PROGRAMS = {
    program.name: program
    for family in (attention, recurrent, feedforward, distances, transformers)
    for program in family.PROGRAMS
}
