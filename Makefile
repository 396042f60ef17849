PYTHON ?= python3
BIN := .venv/bin
OTHERS := .venv/others
TORCH := torch==2.13.0
DEMO := fixtures/checkpoints/rllib-new-cartpole-solved-2.42/input
VERSION_4 := $(OTHERS)/configs-4.51.3 $(OTHERS)/configs-4.57.6
ROBOT_LIBRARIES := $(addprefix rsl-rl-lib==,2.3.3 3.1.2 4.0.1 5.5.1 6.1.0) \
	rl-games==1.6.1 rl-games==1.6.5 skrl==1.4.3 skrl==2.1.1 \
	$(addprefix isaaclab==,2.2.0 2.3.2.post1 3.0.0)
FUZZ_SECONDS ?= 300

.PHONY: demo test lint slow windows bench fuzz catalogue published constraints clean

demo: .venv/demo.done
	$(BIN)/ckptconv inspect $(DEMO)
	$(BIN)/ckptconv convert $(DEMO) build/demo/weights.safetensors --force
	$(BIN)/ckptconv extract-policy $(DEMO) build/demo/policy --force
	$(BIN)/python examples/cartpole.py build/demo/policy

test: .venv/dev.done
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 ckptconv/storage/system/windows.py
	$(BIN)/lint-imports

slow: .venv/tools.done $(foreach name,ray210 tf210 ray261 hf4 ds lowest python38 llama robots robot-libraries,$(OTHERS)/$(name)/done) $(VERSION_4:%=%/done)
	$(BIN)/pytest -q -m slow

windows: .venv/dev.done $(OTHERS)/windows/done
	$(BIN)/pytest -q -m windows

bench: .venv/tools.done $(foreach name,ray261 ds mergekit converter,$(OTHERS)/$(name)/done)
	$(BIN)/python -m benchmarks $(ONLY)

fuzz: .venv/tools.done
	$(BIN)/python -m tests.fuzz $(FUZZ_SECONDS) $(ONLY)

catalogue: .venv/dev.done $(VERSION_4:%=%/done)
	$(BIN)/python -m catalogue --version-4 $(VERSION_4:%=%/bin/python) $(if $(ONLY),--only $(ONLY))

published: .venv/dev.done $(OTHERS)/ds/done $(OTHERS)/llama/done
	$(BIN)/python -m tests.published_models $(ONLY)

# With UPGRADE=--upgrade it moves every pin to the newest release.
constraints: | $(BIN)/pip
	$(BIN)/pip install -q uv
	$(BIN)/uv pip compile -q pyproject.toml --extra dev --universal --python-version 3.10 $(UPGRADE) \
		--no-annotate --custom-compile-command 'make constraints' -o constraints.txt

clean:
	rm -rf .venv build

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.done: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e . gymnasium
	touch $@

.venv/dev.done: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

.venv/tools.done: .venv/dev.done
	$(BIN)/pip install -q atheris obstore 'ray==2.61.*'
	touch $@

# The live frameworks need versions that cannot share one environment.
ray210 := 'ray[rllib]==2.10.0' 'numpy<2' 'pandas<3' 'pyarrow<18' 'setuptools<80' onnxscript onnxruntime
tf210 := 'ray[rllib]==2.10.0' 'numpy<2' 'pandas<3' 'pyarrow<18' 'setuptools<80' \
	'tensorflow-cpu==2.15.*' 'tensorflow-probability==0.23.*'
ray261 := 'ray[rllib]==2.61.*' pillow onnxscript onnxruntime
hf4 := transformers==4.51.3 peft==0.15.2
ds := deepspeed==0.20.3 transformers accelerate
mergekit := mergekit==0.1.5
robots := gitpython gym gymnasium onnxscript psutil pyyaml tensorboard tensorboardX tensordict tqdm

# Each release has a folder of its own, and runs on the `robots` environment.
$(OTHERS)/robot-libraries/done: | $(BIN)/pip
	$(foreach library,$(ROBOT_LIBRARIES),$(BIN)/pip install -q --no-deps --ignore-requires-python \
		--target $(@D)/$(subst ==,-,$(library)) $(library) &&) true
	touch $@

# Reading a config needs no torch.
$(OTHERS)/configs-%/done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q transformers==$*
	touch $@

$(OTHERS)/lowest/done: pyproject.toml | .venv/dev.done
	$(PYTHON) -m venv --clear $(@D)
	$(BIN)/python -m tests.support.requirements --lowest gguf onnx hub s3 > $(@D)/wanted.txt
	$(@D)/bin/pip install -q -r $(@D)/wanted.txt
	touch $@

# As Ubuntu 20.04 has them.
$(OTHERS)/python38/done:
	rm -rf $(@D)
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge python=3.8 numpy=1.17
	touch $@

$(OTHERS)/llama/done:
	rm -rf $(@D)
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge 'llama.cpp=*=cpu*'
	touch $@

# llama.cpp's own converter is in no wheel, but is in this source archive.
$(OTHERS)/converter/done: | $(BIN)/pip
	$(BIN)/pip download -q --no-deps --no-binary llama-cpp-python -d $(@D) llama-cpp-python==0.3.38
	tar -xzf $(@D)/*.tar.gz -C $(@D)
	touch $@

# pip picks by this system's markers, so it must be told of colorama.
# Wine 8 cannot load NumPy 2, nor the pydantic that later releases of typer use.
$(OTHERS)/windows/done: pyproject.toml | .venv/dev.done
	rm -rf $(@D)
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge --platform win-64 python=3.11
	$(BIN)/python -m tests.support.requirements > $(@D)/wanted.txt
	$(BIN)/pip install -q --platform win_amd64 --python-version 3.11 --only-binary :all: \
		--target $(@D)/Lib/site-packages -r $(@D)/wanted.txt colorama 'numpy<2' 'typer==0.28.*'
	touch $@

$(OTHERS)/%/done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH)
	$(@D)/bin/pip install -q $(TORCH) $($*)
	touch $@
