module @quickmatch {
  func.func public @main(%arg0: tensor<2x2xf32>, %arg1: tensor<2xf32>, %arg2: tensor<1x2xf32>) -> (tensor<1x2xf32>) {
    %0 = stablehlo.transpose %arg0, dims = [1, 0] : (tensor<2x2xf32>) -> tensor<2x2xf32>
    %1 = stablehlo.dot_general %arg2, %0, contracting_dims = [1] x [0], precision = [HIGHEST, HIGHEST] : (tensor<1x2xf32>, tensor<2x2xf32>) -> tensor<1x2xf32>
    %2 = stablehlo.reshape %arg1 : (tensor<2xf32>) -> tensor<1x2xf32>
    %3 = stablehlo.add %1, %2 : tensor<1x2xf32>
    %4 = stablehlo.constant dense<0.0> : tensor<f32>
    %5 = stablehlo.broadcast_in_dim %4, dims = [] : (tensor<f32>) -> tensor<1x2xf32>
    %6 = stablehlo.maximum %3, %5 : tensor<1x2xf32>
    return %6 : tensor<1x2xf32>
  }
}
