# %% [markdown]
# # A debugging walk: from a bad dump to the faulty stage
#
# **Question.** A port of the delta rule is slightly off on one shape. Is that rounding or a bug? If
# it is a bug, where does it show, and which stage makes it?

# %%
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from IPython.display import display

import gdr_jax
from npu_model import check, compare, diagnose, dumps, intermediates
from npu_model.compare import nrmse

plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})
kernel = gdr_jax.KERNEL
problem = gdr_jax.Problem(lengths=(192,), key_heads=2, value_heads=2, key_dim=64, value_dim=64)
inputs = gdr_jax.random_inputs(problem, key_correlation=0, decay=0.5)

# %% [markdown]
# ## The dump
#
# In place of a chip, the reference runs with one of the shipped kernel's real bugs, and its arrays
# go to raw `.bin` files. Only this cell knows which bug.

# %%
dumped = kernel.run_stages(**inputs, fault="scratch_overflow")
with tempfile.TemporaryDirectory() as folder:
    dump = {}
    for name, array in dumped.items():
        np.asarray(array).tofile(path := Path(folder, f"{name}.bin"))
        dump[name] = dumps.load(path, dtype=array.dtype, shape=array.shape)

# %% [markdown]
# ## 1. What the usual checks say
#
# The vendor has several standards of accuracy. Their tolerances are meant for all kernels, so they
# can disagree about this one. *nrmse* is the rms error divided by the rms of the true values.

# %%
truth, _ = kernel.definition(**inputs)
comparison = compare.report(dump["out"], truth)
display(comparison.with_all_standards())

# %% [markdown]
# ## 2. Where the error is
#
# The reference shows how large the error *should* be in each place. A pattern that follows the
# chunks is not rounding.

# %%
right = intermediates(kernel, inputs)
fig, ax = plt.subplots(figsize=(8, 3.2))
for label, out in {"dump": dump["out"], "reference": np.asarray(right["out"])}.items():
    ax.semilogy([nrmse(*pair) for pair in zip(out, truth, strict=True)], ".-", label=label)
ax.set(xlabel="token", ylabel="nrmse against float64", xticks=range(0, 193, 64))
ax.set_title("Error by token; chunks start at the ticks")
ax.grid(axis="x")
fig.legend(loc="outside right center")
plt.show()

# %% [markdown]
# ## 3. Which stage makes it
#
# Stages that read the faulty one are wrong too. So compute each stage again *from the dump's own
# inputs*: the only one that still disagrees is the culprit.

# %%
given = {name: x for name, x in dump.items() if name not in ("state_f32", *kernel.outputs)}
again = kernel.run_stages(**inputs, given=given, recomputed=True)
plain, own = ({name: nrmse(given[name], x[name]) for name in given} for x in (right, again))
culprit = max(own, key=own.get)

fig, (ax, image) = plt.subplots(1, 2, figsize=(10, 3.4), width_ratios=(2, 1))
places = np.arange(len(given))
ax.bar(places - 0.2, list(plain.values()), 0.4, label="against the reference")
ax.bar(places + 0.2, list(own.values()), 0.4, label="against the stage on the dump's inputs")
ax.set_xticks(places, list(given))
ax.set(xlabel="stage", ylabel="nrmse", title="How far each dumped stage is off")
ax.set_yscale("symlog", linthresh=1e-4)
ax.set_ylim(0, 50)
ax.legend(loc="upper left")
difference = abs(given[culprit] - np.asarray(again[culprit]))[0, 0]
fig.colorbar(image.imshow(difference, cmap="Reds"), label="absolute error")
image.set(xlabel="column", ylabel="row", title=f"{culprit} of the first chunk")
plt.show()

# %% [markdown]
# ## 4. All of that in one call
#
# `diagnose` judges each place against the rounding that is possible there, and tries the known
# faults. It needs only the output.

# %%
diagnosis = diagnose(kernel, inputs, {"out": dump["out"]})
print(diagnosis.summary)

# %% [markdown]
# ## 5. Down to the call
#
# Put the suspected fault into the tile program, and the checker names the instruction.

# %%
program = gdr_jax.build_program(problem, chip="310P3", bugs=[diagnosis.fault])
hazards = [hazard for hazard in check(program) if hazard.severity == "error"]
print(hazards[0])

# %% [markdown]
# ## Conclusion

# %%
passed = [name for name, verdict in comparison.standards.items() if verdict.passed]
beyond_rounding = 1e-5  # these stages are held in fp32
rows = np.flatnonzero((difference > beyond_rounding).any(axis=1))
off, at_fault = ([name for name in x if x[name] > beyond_rounding] for x in (plain, own))
excess = comparison.nrmse / nrmse(right["out"], truth)
print(
    f"The dump's nrmse is {comparison.nrmse:.1e}, {excess:.0f} times the reference's. "
    f"Standards that pass it: {', '.join(passed) or 'none'}.",
    f"The stages {', '.join(off)} differ from the reference. Computed from the dump's own inputs, "
    f"only {', '.join(at_fault)} still differs, in rows {rows[0]} to {rows[-1]}.",
    f"From the output alone, diagnose gives the verdict '{diagnosis.verdict}', and names the stage "
    f"{diagnosis.stage} and the fault {diagnosis.fault}.",
    f"The checker finds {hazards[0].kind} in the program's stage {hazards[0].calls[-1].stage}.",
    sep="\n",
)
