"""Draws programs for the symbolic API: a Module, or an executor that the program binds itself."""

from tests.fuzz.writer import OPTIMIZERS, Writer

#: How a graph ends. The first needs head gradients, and the others are losses.
_HEADS = {
    "none": "h",
    "softmax": "mx.sym.SoftmaxOutput(h.flatten() / 8, mx.sym.var('label'))",
    "regression": "mx.sym.LinearRegressionOutput(h, mx.sym.var('label'))",
    "loss": "mx.sym.MakeLoss(h * 3)",
}


class _SymbolProgram(Writer):
    """What Modules and executors share. Both end up with an executor named `executor`."""

    def __init__(self, random, model):
        super().__init__(random)
        self.model, self.batch = model, random.choice(model.batches)
        self.head = self.pick({"none": 3, "softmax": 2, "regression": 1, "loss": 1})
        self.has_label = "label" in _HEADS[self.head]
        self.request = self.pick({"write": 3, "add": 1})
        self.line(self.init_line(f"opt_level='{self.pick({'O1': 3, 'O2': 1})}'"))
        self.line(*(f"{name} = {constructor}" for name, constructor in model.layers.items()))
        self.line("F, x = mx.sym, mx.sym.var('data')", *(line for line, _ in model.lines))
        self.line(f"symbol = {_HEADS[self.head]}")
        self.bind()
        for _ in range(random.randint(1, 3)):
            self.pick(self.actions())()
        self.inference()
        self.line("see_module(executor, gradients=False)")

    def actions(self):
        return {self.training: 6, self.inference: 1, self.write_parameter: 2, self.no_backward: 1}

    def shapes(self, batch=None):
        batch = batch or self.batch
        label = (batch,) if self.head == "softmax" else (batch, *self.model.shape)
        data = {"data": (batch, *self.model.input_shape)}
        return data | {"label": label} if self.has_label else data

    def inputs(self, batch=None):
        label = self.shapes(batch).get("label")
        labels = [f"labels({label}, 2)"] * self.has_label
        return [self.model.input(batch or self.batch), *labels]

    def weight(self):
        return self.random.choice(self.model.weights).replace(".", "_")

    def write_parameter(self):
        name = self.weight()
        array = f"executor.arg_dict['{name}']"
        write = self.random.choice(["{}[:] = {}", "in_thread(lambda: assign({}, nd.array({})))"])
        self.line(write.format(array, f"new_values('{name}', {array}.shape)"))

    def inference(self):
        self.forward(is_train=False)
        self.line("see(executor.outputs)")

    def no_backward(self):
        self.forward(is_train=True)
        self.line("see(executor.outputs)")

    def training(self):
        for _ in range(3 if self.chance(0.25) else 1):  # the third pass repeats a launch
            self.forward(is_train=True)
        self.line(*["see(executor.outputs)"] * self.chance(0.6))
        if self.chance(0.35):
            self.pick({self.write_parameter: 2, self.wrong_head: 2, self.write_output: 1})()
        self.backward("[array(executor.outputs[0].shape)]" * (self.head == "none"))
        self.line("see_module(executor)")

    def wrong_head(self):
        if self.head == "none":
            # A Module takes the rows that it needs, so one with too many is not wrong.
            rows = "executor.outputs[0].shape[1:]"
            shapes = ["(1,)", rows, f"({self.batch - 1 or '1, 1'}, *{rows})"]
            with self.block("with attempt():"):
                self.backward(self.random.choice(["", *(f"[array({s})]" for s in shapes)]))
                self.line("nd.waitall()")

    def write_output(self):
        """A loss head computes its gradient from its output."""
        if self.has_label:
            self.line("executor.outputs[0][:] = values(executor.outputs[0].shape)")


class ModuleProgram(_SymbolProgram):
    def actions(self):
        return super().actions() | {self.change_batch: 1.5, self.share: 1, self.set_params: 1}

    def bind_line(self, name, request, options=""):
        shapes = list(self.shapes().items())
        arguments = f"{shapes[:1]}, {shapes[1:] or None}, grad_req='{request}'{options}"
        self.line(f"{name} = mx.mod.Module(symbol, {self.options})", f"{name}.bind({arguments})")

    def bind(self):
        self.options = f"label_names={['label'] * self.has_label}"
        if len(self.model.weights) > 1 and self.chance(0.2):
            self.options += f", fixed_param_names=['{self.weight()}']"
        wants_gradient = self.model.kind != "tokens" and self.chance(0.5)
        self.bind_line("module", self.request, f", inputs_need_grad={wants_gradient}")
        self.line("module.init_params(Sparse())")
        self.line(f"module.init_optimizer('local', {self.random.choice(OPTIMIZERS)})")
        self.line("executor = module._exec_group.execs[0]")

    def batch_text(self, batch=None):
        data, *labels = self.inputs(batch)
        return f"mx.io.DataBatch([{data}], [{', '.join(labels)}])"

    def forward(self, is_train):
        self.line(f"module.forward({self.batch_text()}, is_train={is_train})")

    def backward(self, heads):
        self.line(f"module.backward({heads})")

    def training(self):
        super().training()
        self.line(*["module.update()"] * self.chance(0.5))

    def change_batch(self):
        self.batch = self.random.choice(self.model.batches)
        self.forward(is_train=False)
        self.line("executor = module._exec_group.execs[0]", "see(module.get_outputs())")
        if self.request == "add" and "inputs_need_grad=True" in self.text():
            self.line("executor.grad_dict['data'][:] = 0")  # stock leaves a new one uninitialised

    def share(self):
        """A second Module on the same parameters and gradients, with a request of its own."""
        self.bind_line("other", self.random.choice(["write", "add"]), ", shared_module=module")
        self.line(f"other.forward({self.batch_text()}, is_train=True)")
        self.line(
            f"other.backward({'[array(other.get_outputs()[0].shape)]' * (self.head == 'none')})"
        )
        self.line("see_module(other)")

    def set_params(self):
        name = self.weight()
        self.line("arguments, statistics = module.get_params()")
        self.line(f"arguments['{name}'][:] = new_values('{name}', arguments['{name}'].shape)")
        self.line("module.set_params(arguments, statistics)")


class ExecutorProgram(_SymbolProgram):
    def actions(self):
        return super().actions() | {self.wrong_input: 1, self.write_memory: 4 * bool(self.lent)}

    def bind(self):
        self.line(f"executor = symbol.simple_bind(mx.cpu(), '{self.request}', **{self.shapes()})")
        with self.block("for name, bound in (executor.arg_dict | executor.aux_dict).items():"):
            self.line("Sparse()(name, bound)")
        self.lent = self.weight() if self.chance(0.4) else None
        if self.lent:  # this weight lives in NumPy's memory
            self.line(f"memory = executor.arg_dict['{self.lent}'].asnumpy()")
            self.line(
                f"arguments = executor.arg_dict | {{'{self.lent}': nd.from_numpy(memory[:])}}"
            )
            gradients = f"executor.grad_dict, '{self.request}', executor.aux_dict"
            self.line(f"executor = symbol.bind(mx.cpu(), arguments, {gradients})")

    def forward(self, is_train):
        inputs = zip(self.shapes(), self.inputs(), strict=True)
        self.line(f"executor.forward({is_train}, {', '.join(map('='.join, inputs))})")

    def backward(self, heads):
        self.line(f"executor.backward({heads})")

    def wrong_input(self):
        with self.block("with attempt():"):
            self.line(f"executor.forward(data=array({(1009, *self.model.input_shape[:-1], 1)}))")

    def write_memory(self):
        self.inference()
        self.line("nd.waitall()", f"memory[:] = new_values('{self.lent}', memory.shape)")
        self.inference()
