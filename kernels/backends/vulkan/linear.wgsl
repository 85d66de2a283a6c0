// A matmul's input as a plain matrix.

fn inputs(rows: vec4i, quad: i32) -> Bits {
  return Bits(x(rows.x, quad), x(rows.y, quad), x(rows.z, quad), x(rows.w, quad));
}
