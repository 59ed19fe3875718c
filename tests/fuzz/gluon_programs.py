"""Draws Gluon programs: eager, hybridized, or eager with hybridized layers."""

from tests.fuzz import methods
from tests.fuzz.writer import OPTIMIZERS, Writer

#: `probe(image)` is a deferred value that is exact, whatever the model has been through.
_PROBE = "nn.Conv2D(4, 1, in_channels=3, prefix='probe_')"
_IMAGE = (2, 3, 4, 4)
_DEFERRED = [
    *["probe(image)"] * 3,
    "nd.relu(probe(image))",
    "probe(image) + 1",
    "probe(image).reshape((0, -1)).reshape((2, 4, 4, 4))",
    "nd.split(nd.concat(probe(image), probe(image * 2)), num_outputs=2)[1]",
]
_HYBRID_FLAGS = ["", "", "static_alloc=STATIC", "static_alloc=STATIC, static_shape=STATIC"]
#: Statements that write `{value}`, a NumPy array, into `{target}`.
_WRITES = [
    "{target}[:] = {value}",
    "{target}[:] = nd.array({value})",
    "{target}[0:1] = {value}[0:1]",
    "{target}.reshape(-1)[:] = {value}.ravel()",
    "nd.array({value}).copyto({target})",
    "nd.negative({target}, out={target})",
    "in_thread(lambda: assign({target}, {value}))",
    "in_thread(lambda: assign({target}, nd.array({value})))",
]


def call_on_deferred(out, call, deferred=_DEFERRED[0]):
    """Writes one of `methods.all_calls()`, and observes its result and both operands."""
    out.line(f"a, b = {deferred}, array((2, 4, 4, 4))")
    with out.block("with attempt():"):
        out.line(f"see({call})")
    out.line("see(a, b)")


def calls_program(calls, records):
    """A program that makes each of `calls` on a deferred value, in one Block."""
    out = Writer(None)
    out.line("amp.init('bfloat16', layout_optimization=True)", f"probe = {_PROBE}")
    out.line("probe.initialize(Sparse())")
    with out.block("def forward(F, image):"):
        for call in calls:
            call_on_deferred(out, call)
        out.line("return image")
    with out.block(f"with autograd.{'record' if records else 'pause'}():"):
        out.line(f"Net(forward, {{}})(array({_IMAGE}))")
    return out.text()


class GluonProgram(Writer):
    def __init__(self, random, model):
        super().__init__(random)
        self.model = model
        self.style = random.choice(["eager"] * 5 + ["hybridized"] * 3 + ["layers", "no Block"])
        self.call = "forward(nd, {})" if self.style == "no Block" else "net({})"
        self.has_trainer = self.chance(0.4)
        #: Whether the forward function runs on arrays at each call, and so may act on them.
        self.acts = self.style != "hybridized" and self.chance(0.8)
        self.has_second_output = self.chance(0.2)
        self.has_overwritten = self.has_run = False
        self.setup()
        for _ in range(self.pick({1: 6, 2: 3, 3: 1})):
            self.pick({self.training: 6, self.inference: 2, self.unusual_pass: 3})()
            self.has_run = True
            for _ in range(random.randint(0, 2)):
                self.between_passes()
        if self.chance(0.6):
            self.pick({self.training: 1, self.inference: 1})()
        self.line("see(autograd.is_recording(), autograd.is_training())")
        if self.has_trainer or model.statistics:
            self.line("see_parameters(net)")

    def setup(self):
        model, starts_first = self.model, self.chance(0.7) or "Masked" in str(self.model.layers)
        level = self.pick({"O1": 2, "O2": 1})
        # See entry 11 of intended.py.
        guards = level == "O1" or self.chance(0.5)
        is_shared = self.style == "hybridized" and model.shares_weights
        self.copies_weights = level == "O2" and (guards or is_shared)
        init = self.init_line(f"opt_level='{level}'", *["guard=False"] * (not guards))
        self.line(*[init] * starts_first)
        self.line(*(f"{name} = {constructor}" for name, constructor in model.layers.items()))
        if self.acts:
            self.line(f"probe = {_PROBE}", "probe.initialize(Sparse())")
        self.forward_function()
        self.line("net = Net(forward, globals())", "net.initialize(Sparse())")
        # A view of a weight through DLPack. O2 replaces the arrays, and so leaves it behind.
        self.exported = self.weight() if level == "O1" and self.chance(0.15) else None
        if self.exported or self.chance(0.3):
            # Stock's own inference leaves weights in a layout that it cannot export or assign to.
            avoids_layout = self.exported or (self.acts and not starts_first)
            with self.block(f"with autograd.{'train' if avoids_layout else 'predict'}_mode():"):
                self.line(f"see({self.call.format(model.input(model.batches[0]))})")
            self.has_run = True
        if self.exported:
            self.line(f"view = nd.from_dlpack({self.exported}.data().to_dlpack_for_write())")
        self.line(*[init] * (not starts_first), *["amp.prepare(net)"] * (level == "O2"))
        if len(model.weights) > 1 and self.chance(0.2):
            self.line(f"{self.weight()}.grad_req = '{self.pick({'null': 2, 'add': 1})}'")
        self.hybridize()
        if self.has_trainer:
            kind = self.random.choice(["Trainer", "gluon.Trainer"])
            self.line(f"trainer = {kind}(net.collect_params(), {self.random.choice(OPTIMIZERS)})")

    def hybridize(self):
        flags = self.random.choice(_HYBRID_FLAGS)
        if self.style == "hybridized":
            self.line(f"net.hybridize({flags})")
        elif self.style == "layers":
            self.line(*(f"{name}.hybridize({flags})" for name in self.model.layers))

    def weight(self):
        return self.random.choice(self.model.weights)

    def write(self, target, value):
        self.line(self.random.choice(_WRITES).format(target=target, value=value))

    def write_parameter(self, name=None):
        name = name or self.weight()
        value = f"new_values({name}.name, {name}.shape)"
        if self.chance(0.3):
            self.line(f"{name}.set_data(nd.array({value}))")
        else:
            self.write(f"{name}.data()", value)

    # Inside the forward pass

    def forward_function(self):
        lines = self.model.lines
        places = [
            self.random.randrange(1, len(lines))
            for _ in range(self.acts * self.random.randint(1, 3))
        ]
        with self.block("def forward(F, x):"):
            for index, (line, _) in enumerate(lines):
                self.line(line)
                if index == 1 and self.has_second_output:
                    self.line("second = h * 2")
                for _ in range(places.count(index)):
                    self.act()
            self.line("return h, second" if self.has_second_output else "return [h]")

    def act(self):
        actions = {self.call_method: 10, self.use_activation: 5, self.overtake: 4}
        actions |= {self.refuse: 2, self.attach_grad: 2, self.switch_mode: 2, self.repeat: 0.3}
        self.pick(actions | {self.write_parameter_in_pass: 2})()

    def write_parameter_in_pass(self):
        name = self.weight()
        with self.block(f"if all({name}.shape):"), self.block("with autograd.pause():"):
            self.write_parameter(name)

    def call_method(self):
        self.line(f"image = array({_IMAGE})")
        call = self.random.choice(methods.all_calls())
        call_on_deferred(self, call, self.random.choice(_DEFERRED))

    def use_activation(self):
        """Reads `h`, or keeps it, as logging does."""
        choices = ["see(h)", "see_at_end(h)", "see_at_end(h * 2)", "see_at_end(h.detach())"]
        choices += ["see(h.shape, h.dtype, h.context)", "see(nd.array(h))", "see_at_end(h[0])"]
        choices += ["see(in_thread(lambda: h.asnumpy()))", "nd.waitall()", "mx.random.seed(1)"]
        choices += ["h = Double()(h)", "h = h.copy()", "h = h[:]", "h = h.as_in_context(mx.cpu())"]
        choices += ["h = h.astype('float64').astype('float32')", "h + 1"]
        self.line(self.random.choice(choices))

    def overtake(self):
        """Changes what deferred work has read, before its result is read."""
        kind = self.pick({"input": 3, "weight": 2, "activation": 1, "iterator": 1, "DLPack": 1})
        if kind == "iterator":
            self.line(f"batches = csv_iterator({_IMAGE})", "image = batches.next().data[0]")
        else:
            self.line(f"image = array({_IMAGE})")
        if kind == "DLPack":
            self.line("shared = nd.from_dlpack(image.to_dlpack_for_write())")
        self.line(f"a = {self.random.choice(_DEFERRED)}")
        if kind == "iterator":
            self.line("[batches.next() for _ in range(7)]")
        elif kind == "DLPack":  # the engine orders nothing between the two arrays
            self.line("nd.waitall()", f"shared[:] = values({_IMAGE})")
        else:
            self.line(*["b = a * 2"] * (kind == "activation"))
            target = {"input": "image", "weight": "probe.weight.data()", "activation": "a"}[kind]
            with self.block("with autograd.pause():" if self.chance(0.3) else "with attempt():"):
                self.write(target, f"values({target}.shape)")
            self.line(*["see(b)"] * (kind == "activation"))
        self.line("see(a)")

    def refuse(self):
        """Operands that do not fit, which both sides must refuse and survive."""
        wrong = ["h + array((3, 5, 7, 11, 13))", "nd.elemwise_add(h, h.reshape(-1))"]
        wrong += ["h.reshape((1009, -1)) + 1", "nd.concat(h, h.expand_dims(0))", "h.sum(axis=7)"]
        wrong += [
            "probe(array((2, 5, 4, 4)))",
            "h + h.astype('int32')",
            "nd.dot(h, array((1009, 2)))",
        ]
        wrong += ["nd.split(h, num_outputs=1009)", "h.transpose((0,) * 7)", "h[1009]"]
        with self.block("with attempt():"):
            self.line(f"see(({self.random.choice(wrong)}).shape)")

    def attach_grad(self):
        subject = self.random.choice(["array((2, 3))", "x", "h", "h.detach()"])
        self.line(f"leaf = {subject}", "leaf.attach_grad()", "see_at_end(leaf.grad)")
        self.line(*["h = leaf + h"] * (subject == "h.detach()"))

    def switch_mode(self):
        scopes = ["autograd.pause()", "autograd.train_mode()", "autograd.predict_mode()"]
        scopes += ["amp.autocast(False)", "mx.engine.bulk(8)", "mx.cpu(1)"]
        with self.block(f"with {self.random.choice(scopes)}:"):
            self.line("see_at_end(h * 2)")
            self.line("mask = nd.Dropout(nd.ones_like(h).reshape(-1).tile(64))")
        self.line("see(mask.min(), mask.max())")

    def repeat(self):
        """More settings of one operator than are compiled."""
        with self.block(f"for shift in range({self.random.choice([23, 26])}):"):
            self.line(f"see(probe(array({_IMAGE})) + shift)")

    # Passes

    def new_input(self, name="x", wants_gradient=False):
        self.line(f"{name} = {self.model.input(self.random.choice(self.model.batches))}")
        if wants_gradient:
            self.line(f"{name}.attach_grad({self.pick({'': 3, repr('add'): 1})})")

    def rehearse(self, is_training, wants_gradient=False):
        """Sometimes runs two passes first, after which a hybridized Block repeats its launch."""
        if self.style == "hybridized" and self.chance(0.4):
            with self.block("for _ in range(2):"):
                self.new_input(wants_gradient=wants_gradient)
                if is_training:
                    self.record("x")
                    with self.block("with attempt():"):
                        self.backward()
                else:
                    self.line(self.call.format("x"))

    def inference(self):
        self.rehearse(is_training=False)
        self.new_input()
        call = self.call.format("x")
        self.line(f"see({f'in_thread(lambda: {call})' if self.chance(0.1) else call})")

    def record(self, *inputs):
        with self.block("with autograd.record():"):
            self.line(*(f"{x.replace('x', 'ys')} = {self.call.format(x)}" for x in inputs))

    def backward(self, outputs="ys", options=""):
        self.line(f"autograd.backward({outputs}, [array(y.shape) for y in {outputs}]{options})")

    def training(self):
        wants_gradient = self.model.kind != "tokens" and self.chance(0.6)
        self.rehearse(True, wants_gradient)
        self.new_input(wants_gradient=wants_gradient)
        self.record("x")
        self.line(*["see(ys)"] * self.chance(0.5))
        if self.chance(0.4):
            self.before_backward()
        has_plain_rnn = "rnn.GRU" in self.text() or "rnn.RNN" in self.text()
        ending = self.pick({"plain": 6, "retained": 2, "loss": 2, "first": 1, "grad": 1})
        with self.block("with attempt():"):
            if ending == "retained":
                self.backward(options=", retain_graph=True")
                writes = {} if self.copies_weights else {self.step: 2, self.write_parameter: 1}
                self.pick(writes | {self.zero_grad: 1})()
                self.backward()
            elif ending == "loss":
                with self.block("with autograd.record():"):
                    self.line(f"loss = {self.loss()}")
                self.line("loss.backward()", "see(loss)")
            elif ending == "grad" and wants_gradient and not has_plain_rnn:
                self.line("see(autograd.grad(ys[0], [x], array(ys[0].shape)))")
            else:
                self.backward("ys[-1:]" if ending == "first" else "ys")
        self.line("see(ys, x.grad)" if not self.has_overwritten else "see(x.grad)")
        self.line("see_parameters(net)")
        if self.has_trainer:
            self.step()

    def loss(self):
        if self.chance(0.5):
            return "gluon.loss.L2Loss()(ys[0], array(ys[0].shape))"
        targets = "labels(ys[0].shape[:-1], ys[0].shape[-1])"
        return f"gluon.loss.SoftmaxCrossEntropyLoss()(ys[0] / 8, {targets})"

    def before_backward(self):
        actions = {self.write_parameter: 4 * (not self.copies_weights)}
        actions |= {self.change_request: 2, self.other_inference: 2}
        actions |= {self.wrong_head: 1, self.zero_grad: 1, self.overwrite: 2, self.hybridize: 0.5}
        self.pick(actions)()

    def other_inference(self):
        self.line(f"see({self.call.format(self.model.input(self.model.batches[-1]))})")

    def wrong_head(self):
        with self.block("with attempt():"):
            self.line("checked_backward(ys[0], array((1009, *ys[0].shape[1:])))")

    def overwrite(self):
        if self.has_overwritten or self.has_trainer or self.model.kind == "tokens":
            return
        self.has_overwritten, target = True, self.random.choice(["x", "ys[0]"])
        with self.block("if OVERWRITES:"):
            self.write(target, f"values({target}.shape)")

    def unusual_pass(self):
        passes = {self.several_calls: 3, self.no_backward: 1, self.failure: 1, self.wrong_input: 1}
        self.pick(passes | {self.interrupt: 2 * (self.has_run and not self.acts)})()

    def several_calls(self):
        count = self.random.randint(2, 3)
        for index in range(count):
            self.new_input(f"x{index}")
        self.record(*(f"x{index}" for index in range(count)))
        # Stock's first backward pass cuts a frozen parameter or a statistic out of the others.
        if self.chance(0.4) or self.model.statistics or "'null'" in self.text():
            self.backward(f"[{', '.join(f'*ys{index}' for index in range(count))}]")
            self.reset_statistics()
        else:
            for index in self.random.sample(range(count), count):
                self.backward(f"ys{index}")
        self.line("see_parameters(net)")

    def no_backward(self):
        self.new_input()
        scope = self.random.choice(["record()", "record()", "train_mode()", "record(False)"])
        with self.block(f"with autograd.{scope}:"):
            self.line(f"see({self.call.format('x')})")

    def failure(self):
        self.new_input()
        with self.block("with attempt(), autograd.record():"):
            self.line(f"ys = {self.call.format('x')}")
            self.line(f"raise {self.random.choice(['Failure', 'KeyboardInterrupt'])}")
        self.line("see(autograd.is_recording(), autograd.is_training(), ys)")

    def wrong_input(self):
        self.inference()
        with self.block("with attempt():"), self.block("with autograd.record():"):
            self.line(f"see({self.call.format('array((2, 1, 1, 1, 1, 7, 5))')})")

    def interrupt(self):
        self.new_input()
        self.record("x")  # stock does not survive an interrupt while it traces a Block
        self.new_input()
        with self.block(f"with interrupted({int(2 ** self.random.uniform(0, 7))}):"):
            self.record("x")
        self.line("see(autograd.is_recording(), autograd.is_training())")
        self.reset_statistics()

    def reset_statistics(self):
        self.line(*(f"{name}.set_data(nd.ones({name}.shape))" for name in self.model.statistics))

    # Between passes

    def between_passes(self):
        actions = {self.write_parameter: 4, self.change_request: 3, self.zero_grad: 1}
        actions |= {self.hybridize: 1, self.save_and_load: 1, self.skipped_step: 0.5}
        self.pick(actions | {self.write_through_view: 10 * bool(self.exported)})()

    def change_request(self):
        if self.chance(0.25):
            self.line(f"{self.weight()}.data().attach_grad('{self.pick({'write': 1, 'add': 1})}')")
        else:
            request = self.pick({"write": 1, "add": 2, "null": len(self.model.weights) > 2})
            self.line(f"{self.weight()}.grad_req = '{request}'")

    def zero_grad(self):
        self.line("net.collect_params().zero_grad()")

    def step(self):
        if self.has_trainer:
            self.line("trainer.step(8, ignore_stale_grad=True)")

    def skipped_step(self):
        has_other_gradients = "data().attach_grad" in self.text() or "leaf" in self.text()
        if not self.has_trainer or self.model.statistics or has_other_gradients:
            return
        self.new_input()
        self.record("x")
        with self.block("if SKIPS_STEPS:"):
            self.line("autograd.backward(ys, [array(y.shape) * np.nan for y in ys])")
            self.step()
        self.zero_grad()

    def save_and_load(self):
        self.line("net.save_parameters(folder + '/net')")
        self.write_parameter()
        self.line("net.load_parameters(folder + '/net')")

    def write_through_view(self):
        self.inference()
        self.line("nd.waitall()", f"view[:] = new_values({self.exported}.name, view.shape)")
        self.inference()
