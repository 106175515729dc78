# Builds the simulated card in BUILD, against the toolkit in CUDA. `python -m simulator` calls this.
SOURCES := $(wildcard card/*.cc driver/*.cc libraries/*.cc ptx/*.cc)
OBJECTS := $(SOURCES:%.cc=$(BUILD)/%.o)
# Each of these is empty, and depends on the driver, which has the symbols of them all.
LIBRARIES := libcudart.so.13 libcublas.so.13 libcublasLt.so.13 libcudnn.so.9 libnccl.so.2 libnvidia-ml.so.1

FLAGS := -std=c++20 -O3 -march=native -ffp-contract=off -fno-math-errno -fno-strict-aliasing
FLAGS += -fPIC -fno-semantic-interposition -Wall -Wextra $(if $(JAXOFFLOAD_WERROR),-Werror)

all: $(LIBRARIES:%=$(BUILD)/%) $(BUILD)/bin/ptxas

$(BUILD)/%.o: %.cc Makefile
	mkdir -p "$(@D)"
	$(CXX) $(FLAGS) -I. -isystem "$(CUDA)/include" -MMD -MP -c $< -o $@

$(BUILD)/libcuda.so.1: $(OBJECTS)
	$(CXX) -shared $^ -o $@ -Wl,-soname,$(@F),-Bsymbolic

$(LIBRARIES:%=$(BUILD)/%): $(BUILD)/libcuda.so.1
	$(CXX) -shared -Wl,--no-as-needed $< -o $@ -Wl,-soname,$(@F),-rpath,'$$ORIGIN'

# The folder is also the toolkit that XLA sees.
$(BUILD)/bin/ptxas: ptxas
	mkdir -p "$(@D)"
	ln -sfn "$(CUDA)/nvvm" "$(BUILD)/nvvm"
	ln -sf "$(CUDA)/bin/nvlink" "$(@D)/nvlink"
	ln -sf "$(CUDA)/bin/ptxas" "$(@D)/real-ptxas"
	install $< $@

-include $(OBJECTS:.o=.d)
