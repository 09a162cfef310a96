package conformance

import G "gorgonia.org/gorgonia"

// modelCases are zoo models, as NAME or NAME:VARIANT.
var modelCases = []string{"mlp", "mlp:logsoftmax", "mlp:batch1", "convnet", "resnet", "resnet:batch1", "gpt", "gpt:byindices", "lstm", "lstm:collide", "autoenc", "twoinput", "custom"}

var opCases = []opCase{
	{"Abs", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Abs(a)) }, "torch.abs(a)"},
	{"Sin", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sin(a)) }, "torch.sin(a)"},
	{"Cos", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Cos(a)) }, "torch.cos(a)"},
	{"Neg", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Neg(a)) }, "torch.neg(a)"},
	{"Square", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Square(a)) }, "torch.square(a)"},
	{"Tanh", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Tanh(a)) }, "torch.tanh(a)"},
	{"Sigmoid", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sigmoid(a)) }, "torch.sigmoid(a)"},
	{"Rectify", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Rectify(a)) }, "torch.relu(a)"},
	{"Log+", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Log(a)) }, "torch.log(a)"},
	{"Sqrt+", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sqrt(a)) }, "torch.sqrt(a)"},
	{"InverseSqrt+", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.InverseSqrt(a)) }, "torch.rsqrt(a)"},
	{"Log1p+", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Log1p(a)) }, "torch.log1p(a)"},
	{"Cube", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Cube(a)) }, "a**3"},
	{"Softplus", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Softplus(a)) }, "F.softplus(a)"},
	{"LeakyRelu", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.LeakyRelu(a, 0.1)) }, "F.leaky_relu(a,0.1)"},
	{"Add", [][]int{{3, 4}, {3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Add(a, b)) }, "a+b"},
	{"Sub", [][]int{{3, 4}, {3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sub(a, b)) }, "a-b"},
	{"AddSelf", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Add(a, a)) }, "a+a"},
	{"Div+", [][]int{{3, 4}, {3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.HadamardDiv(a, b)) }, "a/b"},
	{"DivConst", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Div(a, constant(a, 3))) }, "a/3"},
	{"ConstDiv+", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Div(constant(a, 3), a)) }, "3/a"},
	{"ConstSub", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sub(constant(a, 3), a)) }, "3-a"},
	{"ScalarParamAdd", [][]int{{3, 4}, {}}, func(a, b, c *G.Node) *G.Node { return must(G.Add(a, b)) }, "a+b"},
	{"ScalarParamDiv", [][]int{{3, 4}, {}}, func(a, b, c *G.Node) *G.Node { return must(G.Div(a, b)) }, "a/b"},
	{"Pow+", [][]int{{3, 4}, {3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Pow(a, b)) }, "a**b"},
	{"PowConst", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Pow(a, constant(a, 2))) }, "a**2"},
	{"MinBetween", [][]int{{3, 4}, {3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.MinBetween(a, b)) }, "torch.minimum(a,b)"},
	{"LogSigmoid", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Log(must(G.Sigmoid(a)))) }, "F.logsigmoid(a)"},
	{"Log1pExp", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Log(must(G.Add(constant(a, 1), must(G.Exp(a)))))) }, "F.softplus(a)"},
	{"LogOneMinus+", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Log(must(G.Sub(constant(a, 1), a)))) }, "(1-a).log()"},
	{"ExpMinusOne", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sub(must(G.Exp(a)), constant(a, 1))) }, "a.exp()-1"},
	{"NegNeg", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Neg(must(G.Neg(a)))) }, "a"},
	{"BinaryXent+", [][]int{{3, 4}, {3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.BinaryXent(a, b)) }, "-(b*a.log()+(1-b)*(1-a).log())"},
	{"MatMul", [][]int{{3, 4}, {4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.Mul(a, b)) }, "a@b"},
	{"MatMulAAT", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Mul(a, must(G.Transpose(a)))) }, "a@a.T"},
	{"MatMulCol", [][]int{{3, 4}, {4, 1}}, func(a, b, c *G.Node) *G.Node { return must(G.Mul(a, b)) }, "a@b"},
	{"MatMulRow", [][]int{{1, 4}, {4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.Mul(a, b)) }, "a@b"},
	{"MatVec", [][]int{{3, 4}, {4}}, func(a, b, c *G.Node) *G.Node { return must(G.Mul(a, b)) }, "a@b"},
	{"Dot", [][]int{{4}, {4}}, func(a, b, c *G.Node) *G.Node { return must(G.Mul(a, b)) }, "a@b"},
	{"Outer", [][]int{{3}, {4}}, func(a, b, c *G.Node) *G.Node { return must(G.OuterProd(a, b)) }, "torch.outer(a,b)"},
	{"BMM", [][]int{{2, 3, 4}, {2, 4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.BatchedMatMul(a, b)) }, "a@b"},
	{"BMM4D", [][]int{{2, 3, 3, 4}, {2, 3, 4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.BatchedMatMul(a, b)) }, "a@b"},
	{"BMMtransBsq", [][]int{{2, 4, 4}, {2, 4, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.BatchedMatMul(a, b, false, true)) }, "a@b.mT"},
	{"BMMtransA", [][]int{{2, 4, 3}, {2, 4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.BatchedMatMul(a, b, true, false)) }, "a.mT@b"},
	{"Tensordot", [][]int{{2, 3, 4}, {4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.Tensordot([]int{2}, []int{0}, a, b)) }, "a@b"},
	{"SumAll4D", [][]int{{2, 3, 4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(a)) }, "a.sum()"},
	{"Sum1", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(a, 1)) }, "a.sum(1)"},
	{"Sum3D0", [][]int{{2, 3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(a, 0)) }, "a.sum(0)"},
	{"Sum3D1", [][]int{{2, 3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(a, 1)) }, "a.sum(1)"},
	{"Sum3D2", [][]int{{2, 3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(a, 2)) }, "a.sum(2)"},
	{"Sum4D2", [][]int{{2, 3, 4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(a, 2)) }, "a.sum(2)"},
	{"Sum4D023", [][]int{{2, 3, 4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(a, 0, 2, 3)) }, "a.sum((0,2,3))"},
	{"MeanAll", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Mean(a)) }, "a.mean()"},
	{"Mean3D2", [][]int{{2, 3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Mean(a, 2)) }, "a.mean(2)"},
	{"Mean4D23", [][]int{{2, 3, 4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.Mean(a, 2, 3)) }, "a.mean((2,3))"},
	{"Max0", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Max(a, 0)) }, "a.amax(0)"},
	{"Max1", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Max(a, 1)) }, "a.amax(1)"},
	{"Norm", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Norm(a, 1, 2)) }, "a.norm(dim=1)"},
	{"SoftMax", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.SoftMax(a)) }, "a.softmax(-1)"},
	{"SoftMax0", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.SoftMax(a, 0)) }, "a.softmax(0)"},
	{"SoftMax3D", [][]int{{2, 3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.SoftMax(a)) }, "a.softmax(-1)"},
	{"SoftMaxBig", [][]int{{6, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.SoftMax(must(G.Mul(a, constant(a, 100))))) }, "(a*100).softmax(-1)"},
	{"SoftMaxHuge", [][]int{{6, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.SoftMax(must(G.Mul(a, constant(a, 2000))))) }, "(a*2000).softmax(-1)"},
	{"LogSoftMax", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.LogSoftMax(a)) }, "a.log_softmax(-1)"},
	{"LogSoftMax0", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.LogSoftMax(a, 0)) }, "a.log_softmax(0)"},
	{"BcastVec", [][]int{{3, 4}, {4}}, func(a, b, c *G.Node) *G.Node { return must(G.BroadcastAdd(a, b, nil, []byte{0})) }, "a+b"},
	{"BcastCol", [][]int{{3, 4}, {3, 1}}, func(a, b, c *G.Node) *G.Node { return must(G.BroadcastHadamardProd(a, b, nil, []byte{1})) }, "a*b"},
	{"Bcast3D01", [][]int{{2, 3, 4}, {1, 1, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.BroadcastAdd(a, b, nil, []byte{0, 1})) }, "a+b"},
	{"Bcast3D2", [][]int{{2, 3, 4}, {2, 3, 1}}, func(a, b, c *G.Node) *G.Node { return must(G.BroadcastSub(a, b, nil, []byte{2})) }, "a-b"},
	{"Transpose", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Transpose(a)) }, "a.T"},
	{"Transpose4D", [][]int{{2, 3, 4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.Transpose(a, 0, 3, 1, 2)) }, "a.permute(0,3,1,2)"},
	{"Reshape", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Reshape(a, []int{2, 6})) }, "a.reshape(2,6)"},
	{"ReshapeAlias", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node {
		return must(G.Add(must(G.Reshape(must(G.Tanh(must(G.Reshape(a, []int{2, 6})))), []int{3, 4})), a))
	}, "a.tanh()+a"},
	{"SliceCols", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Slice(a, nil, G.S(1, 3))) }, "a[:,1:3]"},
	{"SliceCol", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Slice(a, nil, G.S(1))) }, "a[:,1]"},
	{"SliceStep", [][]int{{6, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Slice(a, G.S(0, 6, 2))) }, "a[0:6:2]"},
	{"Slice3DMid", [][]int{{2, 3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Slice(a, nil, G.S(1))) }, "a[:,1]"},
	{"Slice3DMidMatMul", [][]int{{2, 3, 4}, {4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.Mul(must(G.Slice(a, nil, G.S(1))), b)) }, "a[:,1]@b"},
	{"SliceColsSoftMax", [][]int{{3, 6}}, func(a, b, c *G.Node) *G.Node { return must(G.SoftMax(must(G.Slice(a, nil, G.S(1, 4))))) }, "a[:,1:4].softmax(-1)"},
	{"SliceColsSum", [][]int{{3, 6}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(must(G.Slice(a, nil, G.S(1, 4))), 1)) }, "a[:,1:4].sum(1)"},
	{"SliceOverlap", [][]int{{4, 4}}, func(a, b, c *G.Node) *G.Node {
		return must(G.Add(must(G.Tanh(must(G.Slice(a, G.S(0, 3))))), must(G.Exp(must(G.Slice(a, G.S(1, 4)))))))
	}, "a[:3].tanh()+a[1:].exp()"},
	{"Concat1", [][]int{{3, 4}, {3, 2}}, func(a, b, c *G.Node) *G.Node { return must(G.Concat(1, a, b)) }, "torch.cat([a,b],1)"},
	{"Concat1Width1", [][]int{{3, 4}, {3, 1}}, func(a, b, c *G.Node) *G.Node { return must(G.Concat(1, a, b)) }, "torch.cat([a,b],1)"},
	{"Concat1MatMul", [][]int{{3, 4}, {4, 2}, {4, 3}}, func(a, b, c *G.Node) *G.Node { return must(G.Concat(1, must(G.Mul(a, b)), must(G.Mul(a, c)))) }, "torch.cat([a@b,a@c],1)"},
	{"ByIndices", [][]int{{5, 3}}, func(a, b, c *G.Node) *G.Node { return must(G.ByIndices(a, indices(a, 3, 0, 2), 0)) }, "a[[3,0,2]]"},
	{"ByIndicesAx1", [][]int{{3, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.ByIndices(a, indices(a, 3, 0, 3), 1)) }, "a[:,[3,0,3]]"},
	{"Conv", [][]int{{2, 3, 6, 6}, {4, 3, 3, 3}}, func(a, b, c *G.Node) *G.Node {
		return must(G.Conv2d(a, b, []int{3, 3}, []int{1, 1}, []int{1, 1}, []int{1, 1}))
	}, "F.conv2d(a,b,padding=1)"},
	{"ConvRect", [][]int{{2, 3, 6, 8}, {4, 3, 3, 2}}, func(a, b, c *G.Node) *G.Node {
		return must(G.Conv2d(a, b, []int{3, 2}, []int{1, 0}, []int{1, 1}, []int{1, 1}))
	}, "F.conv2d(a,b,padding=(1,0))"},
	{"ConvStride", [][]int{{2, 3, 7, 7}, {4, 3, 3, 3}}, func(a, b, c *G.Node) *G.Node {
		return must(G.Conv2d(a, b, []int{3, 3}, []int{1, 1}, []int{2, 2}, []int{1, 1}))
	}, "F.conv2d(a,b,padding=1,stride=2)"},
	{"MaxPool", [][]int{{2, 3, 6, 6}}, func(a, b, c *G.Node) *G.Node { return must(G.MaxPool2D(a, []int{2, 2}, []int{0, 0}, []int{2, 2})) }, "F.max_pool2d(a,2)"},
	{"MaxPoolOdd", [][]int{{2, 3, 7, 7}}, func(a, b, c *G.Node) *G.Node { return must(G.MaxPool2D(a, []int{2, 2}, []int{0, 0}, []int{2, 2})) }, "F.max_pool2d(a,2)"},
	{"MaxPoolPad", [][]int{{2, 3, 6, 6}}, func(a, b, c *G.Node) *G.Node { return must(G.MaxPool2D(a, []int{3, 3}, []int{1, 1}, []int{2, 2})) }, "F.max_pool2d(a,3,2,1)"},
	{"AvgPool", [][]int{{2, 3, 6, 6}}, func(a, b, c *G.Node) *G.Node { return must(G.AveragePool2D(a, []int{2, 2}, []int{0, 0}, []int{2, 2})) }, "F.avg_pool2d(a,2)"},
	{"BN2D", [][]int{{5, 3}, {1, 3}, {1, 3}}, func(a, b, c *G.Node) *G.Node { return batchNorm(a, b, c) }, "F.batch_norm(a,None,None,b.flatten(),c.flatten(),True)"},
	{"BN4D", [][]int{{2, 3, 4, 4}, {1, 3, 1, 1}, {1, 3, 1, 1}}, func(a, b, c *G.Node) *G.Node { return batchNorm(a, b, c) }, "F.batch_norm(a,None,None,b.flatten(),c.flatten(),True)"},
	{"GroupNorm", [][]int{{2, 4, 3, 3}, {1, 4, 1, 1}, {1, 4, 1, 1}}, func(a, b, c *G.Node) *G.Node { return must(G.GroupNorm(a, b, c, 2, 4, 1e-5)) }, "F.group_norm(a,2,b.flatten(),c.flatten())"},
	{"Dropout0", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Dropout(a, 0)) }, "a"},
	{"ResidualAdd", [][]int{{3, 4}, {4, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Add(a, must(G.Tanh(must(G.Mul(a, b)))))) }, "a+(a@b).tanh()"},
	{"ReshapeResidual", [][]int{{3, 4}, {2, 6}}, func(a, b, c *G.Node) *G.Node {
		return must(G.Add(must(G.Reshape(must(G.Exp(must(G.Mul(b, constant(a, 0.3))))), []int{3, 4})), must(G.Sin(a))))
	}, "(b*.3).exp().reshape(3,4)+a.sin()"},
	{"Bcast4D23", [][]int{{2, 3, 4, 5}, {2, 3, 1, 1}}, func(a, b, c *G.Node) *G.Node { return must(G.BroadcastHadamardProd(a, b, nil, []byte{2, 3})) }, "a*b"},
	{"Bcast4D2", [][]int{{2, 3, 4, 5}, {2, 3, 1, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.BroadcastAdd(a, b, nil, []byte{2})) }, "a+b"},
	{"Bcast4D01", [][]int{{2, 3, 4, 5}, {1, 1, 4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.BroadcastAdd(a, b, nil, []byte{0, 1})) }, "a+b"},
	{"Sum4D3", [][]int{{2, 3, 4, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(a, 3)) }, "a.sum(3)"},
	{"SigmoidReshapeAdd", [][]int{{3, 4}, {2, 6}}, func(a, b, c *G.Node) *G.Node { return must(G.Add(must(G.Reshape(must(G.Sigmoid(a)), []int{2, 6})), b)) }, "a.sigmoid().reshape(2,6)+b"},
	{"ReshapeParamTanh", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Tanh(must(G.Reshape(a, []int{2, 6})))) }, "a.tanh()"},
	{"SliceParamTanh", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Tanh(must(G.Slice(a, G.S(0, 2))))) }, "a[:2].tanh()"},
	{"TanhSliceAdd", [][]int{{3, 4}, {2, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Add(must(G.Slice(must(G.Tanh(a)), G.S(0, 2))), b)) }, "a.tanh()[:2]+b"},
	{"FlattenSkip", [][]int{{3, 2, 2}, {4, 4}}, func(a, b, c *G.Node) *G.Node {
		return must(G.Add(must(G.Reshape(a, []int{3, 4})), must(G.Mul(must(G.Reshape(a, []int{3, 4})), b))))
	}, "a.reshape(3,4)+a.reshape(3,4)@b"},
	{"ReshapeSkip", [][]int{{3, 4}, {4, 4}}, func(a, b, c *G.Node) *G.Node {
		return must(G.Add(must(G.Reshape(must(G.Mul(a, b)), []int{3, 2, 2})), must(G.Reshape(must(G.Sin(a)), []int{3, 2, 2}))))
	}, "a@b+a.sin()"},
	{"Residual3D", [][]int{{2, 3, 4}, {4, 4}}, func(a, b, c *G.Node) *G.Node {
		return must(G.Add(a, must(G.Reshape(must(G.Tanh(must(G.Mul(must(G.Reshape(a, []int{6, 4})), b)))), []int{2, 3, 4}))))
	}, "a+(a@b).tanh()"},
	{"Residual3DRelu", [][]int{{2, 3, 4}, {4, 4}}, func(a, b, c *G.Node) *G.Node {
		return must(G.Add(a, must(G.Reshape(must(G.Rectify(must(G.Mul(must(G.Reshape(a, []int{6, 4})), b)))), []int{2, 3, 4}))))
	}, "a+(a@b).relu()"},
	{"SliceKeepDim", [][]int{{3, 4}, {4, 2}}, func(a, b, c *G.Node) *G.Node {
		return must(G.Mul(must(G.Reshape(must(G.Slice(a, G.S(0, 1))), []int{1, 4})), b))
	}, "a[:1]@b"},
	{"SigmoidTail", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Log(must(G.Sigmoid(must(G.Mul(a, constant(a, 20))))))) }, "F.logsigmoid(a*20)"},
	{"XentSharp", [][]int{{6, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Log(must(G.SoftMax(must(G.Mul(a, constant(a, 40))))))) }, "(a*40).log_softmax(-1)"},
	{"ReshapeParamAdd", [][]int{{3, 4}, {2, 6}}, func(a, b, c *G.Node) *G.Node { return must(G.Add(must(G.Reshape(a, []int{2, 6})), b)) }, "a.reshape(2,6)+b"},
	{"ReshapeParamScale", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Mul(must(G.Reshape(a, []int{2, 6})), constant(a, 2))) }, "a*2"},
	{"ReshapeParamBias", [][]int{{2, 3, 4}, {1, 4}}, func(a, b, c *G.Node) *G.Node {
		return must(G.BroadcastAdd(must(G.Reshape(a, []int{6, 4})), b, nil, []byte{0}))
	}, "a+b"},
	{"SliceParamAdd", [][]int{{3, 4}, {2, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Add(must(G.Slice(a, G.S(0, 2))), b)) }, "a[:2]+b"},
	{"SigmoidReshapeAddSwapped", [][]int{{3, 4}, {2, 6}}, func(a, b, c *G.Node) *G.Node { return must(G.Add(b, must(G.Reshape(must(G.Sigmoid(a)), []int{2, 6})))) }, "a.sigmoid().reshape(2,6)+b"},
	{"ReshapeSigmoidOrder", [][]int{{3, 4}, {2, 6}}, func(a, b, c *G.Node) *G.Node { return must(G.Add(must(G.Sigmoid(must(G.Reshape(a, []int{2, 6})))), b)) }, "a.sigmoid().reshape(2,6)+b"},
	{"ReshapeParamSigmoid", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sigmoid(must(G.Reshape(a, []int{2, 6})))) }, "a.sigmoid()"},
	{"Sum4D2of2", [][]int{{2, 3, 2, 5}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(a, 2)) }, "a.sum(2)"},
	{"ByIndices3D", [][]int{{5, 3, 2}}, func(a, b, c *G.Node) *G.Node { return must(G.ByIndices(a, indices(a, 3, 0, 3), 0)) }, "a[[3,0,3]]"},
	{"Sum3D1b", [][]int{{4, 5, 3}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(a, 1)) }, "a.sum(1)"},
	{"ConcatSame", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Concat(1, a, a)) }, "torch.cat([a,a],1)"},
	{"lossSumSq", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(must(G.Square(a)))) }, "(a*a).sum()"},
	{"lossSum", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Sum(a)) }, "a.sum()"},
	{"lossNegMean", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Neg(must(G.Mean(must(G.Tanh(a)))))) }, "-a.tanh().mean()"},
	{"lossPlusOne", [][]int{{3, 4}}, func(a, b, c *G.Node) *G.Node { return must(G.Mean(must(G.Square(must(G.Add(a, constant(a, 1))))))) }, "((a+1)**2).mean()"},
	{"lossScalarAdd", [][]int{{3, 4}, {}}, func(a, b, c *G.Node) *G.Node { return must(G.Add(must(G.Mean(must(G.Square(a)))), b)) }, "(a*a).mean()+b"},
	{"Concat256", [][]int{{2, 256}, {2, 256}}, func(a, b, c *G.Node) *G.Node { return must(G.Concat(1, a, b)) }, "torch.cat([a,b],1)"},
}
