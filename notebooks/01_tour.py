# %% [markdown]
# # A tour: one kernel from maths to bits to time
#
# **Question.** The gated delta rule is three lines of maths. What does the Ascend 310P's kernel for
# it return, bit for bit, how far is that from the truth, and where does its time go?
#
# No NPU is used. Bits are exact under [stated assumptions](../docs/precision/numerics.md),
# and times come from [a model](../docs/kernels/hardware-model.md).

# %%
import matplotlib.pyplot as plt
import numpy as np
from IPython.display import display

import gdr_jax
import npu_model
from npu_model.compare import nrmse, report

plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})
kernel, chip = gdr_jax.KERNEL, npu_model.get_chip("310P3")
problem = gdr_jax.Problem(lengths=(128,), key_heads=1, value_heads=1, key_dim=128, value_dim=128)
inputs = gdr_jax.random_inputs(problem, decay=0.02)

# %% [markdown]
# ## The maths
#
# Each token decays the state, corrects what the state returns for its key, and reads it.

# %%
q, k, v, g, beta = (np.float64(inputs[x][:, 0]) for x in ("query", "key", "value", "g", "beta"))
state, truth = np.float64(inputs["initial_state"][0, 0].T), np.empty_like(v)
for t in range(len(v)):
    state = np.exp(g[t]) * state
    state += np.outer(k[t], beta[t] * (v[t] - k[t] @ state))
    truth[t] = inputs["scale"] * q[t] @ state

# %% [markdown]
# ## The algorithm, and then its bits
#
# The kernel works on chunks of 64 tokens, with matrix products in place of the loop. Its
# *reference* is that algorithm in JAX, and an `Arithmetic` says how it rounds. In float64 it tests
# only the algebra. With the chip's arithmetic it rounds wherever the kernel does. Errors are given
# as *nrmse*: the rms error divided by the rms of the true values.

# %%
algebra, _ = gdr_jax.reference(**inputs, arithmetic=npu_model.FLOAT64)
out, _ = gdr_jax.reference(**inputs, arithmetic=chip.arithmetic)
errors = {
    "chunks in float64": nrmse(np.asarray(algebra)[:, 0], truth),
    "the truth rounded once to fp16": nrmse(truth.astype(np.float16), truth),
    "the kernel": nrmse(out[:, 0], truth),
}
for name, error in errors.items():
    print(f"nrmse of {name}: {error:.2e}")
print("its first bits:", *(f"{bits:04x}" for bits in np.asarray(out).view(np.uint16).flat[:6]))

# %%
fig, ax = plt.subplots(figsize=(6, 3))
size, bins = np.sqrt(np.mean(truth**2)), np.linspace(-1.5e-3, 1.5e-3, 81)
for label, values in {"the kernel": out[:, 0], "one rounding": truth.astype(np.float16)}.items():
    ax.hist(((np.float64(values) - truth) / size).ravel(), bins, histtype="step", label=label)
ax.set(xlabel="error / rms of the output", ylabel="values", title="Errors against float64")
ax.ticklabel_format(axis="x", scilimits=(0, 0))
ax.legend()
plt.show()

# %% [markdown]
# ## The program
#
# The *program* is the kernel as the chip's instructions. Executing them on simulated memories must
# give the reference's bits. `check` looks for *hazards*, such as a race between two pipes.

# %%
program = gdr_jax.build_program(problem, chip=chip)
executed = npu_model.execute(program, inputs, arithmetic=chip.arithmetic)["out"]
differing = report(executed, out).differing
hazards = [hazard for hazard in npu_model.check(program) if hazard.severity == "error"]
print(f"{program.counts().total():,} calls, most often {dict(program.counts().most_common(4))}")
print(f"{differing} of {out.size:,} values differ from the reference; {len(hazards)} hazards")

# %% [markdown]
# ## The time
#
# The same instructions are timed on the chip's pipes. S issues calls, V is the vector unit, M the
# cube (the matrix unit), and the MTEs copy. The *critical path* is the chain of calls that decides
# the total time.

# %%
timing = npu_model.estimate(program)
display(timing)

# %%
fig, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8))
left.barh(list(timing.stage_us), list(timing.stage_us.values()))
left.set(xlabel="modelled time (us)", title="Critical path by stage")
right.barh(list(timing.critical_pipe_us), list(timing.critical_pipe_us.values()))
right.set(xlabel="modelled time (us)", title="Critical path by pipe")
for ax in (left, right):
    ax.invert_yaxis()
plt.show()

# %% [markdown]
# ## Conclusion

# %%
slowest = max(timing.stage_us, key=timing.stage_us.get)
print(
    f"Chunking alone costs an nrmse of {errors['chunks in float64']:.0e}. The kernel's is "
    f"{errors['the kernel']:.2e},",
    f"{errors['the kernel'] / errors['the truth rounded once to fp16']:.1f} times that of storing "
    "the true answer in fp16.",
    f"Its program differs from its reference in {differing} values, and takes a modelled "
    f"{timing.time_us:,.0f} us.",
    "That time is not calibrated: trust the order of the stages more than the figure.",
    f"The longest stage is {slowest}, with {timing.stage_us[slowest] / timing.time_us:.0%}. Pipe "
    f"{timing.limiting_pipe} limits the kernel, and the cube is busy for "
    f"{timing.pipe_load['M']:.1%} of the time.",
    sep="\n",
)
