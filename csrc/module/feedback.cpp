#include "../environment.hpp"
#include "../pool.hpp"
#include "call.hpp"

namespace fp8kit::core {

PyObject* run_feedback(PyObject*, PyObject* arguments) {
  int isa, threads;
  PyObject *format, *objects[8];
  long long rows, block, below, tried;
  if (!PyArg_ParseTuple(arguments, "iiSLOOOOOOO(OLLL)", &isa, &threads, &format, &rows, &objects[0],
                        &objects[1], &objects[2], &objects[3], &objects[4], &objects[5],
                        &objects[6], &objects[7], &block, &below, &tried))
    return nullptr;
  const Kernels* const kernels = kernels_for(isa, threads);
  FeedbackRun run;
  if (!kernels || !unpack_settings(format, &run.format, sizeof(Format))) return nullptr;
  enum { targets, scales, elements, weights, of_columns, costs, of_rows, choices };
  Buffer buffers[8];
  for (int at = 0; at < 8; ++at)
    if (!buffers[at].open(objects[at], at <= elements ? writable : PyBUF_C_CONTIGUOUS))
      return nullptr;
  const auto count = [&](int which) { return Count(buffers[which].len / sizeof(float)); };
  const auto floats = [&](int which) { return static_cast<float*>(buffers[which].buf); };

  constexpr Count width = feedback_columns;
  if (rows < 1 || rows > count(targets)) return refuse("number of rows");
  const Count groups = count(targets) / (rows * width), size = groups * rows * width;
  for (int which : {targets, scales, elements, weights})
    if (count(which) != size) return refuse("panel");
  if (count(of_columns) != width * width || count(costs) != width ||
      count(of_rows) != groups * rows * rows)
    return refuse("feedback");
  if (count(choices) && (count(choices) > 255 || block < 1 || block > longest_searched_block ||
                         width % block || below < 0 || tried <= below || tried > most_tried))
    return refuse("choice of scales");

  run.rows = rows;
  run.column_feedback = floats(of_columns);
  run.column_costs = floats(costs);
  run.choice = {floats(choices), count(choices), block, below, tried};
  return finish(true, [&] {
    run_tasks(groups, threads, [&](Count group) {
      const DefaultFloatingPoint environment;
      FeedbackRun own = run;
      const Count start = group * rows * width;
      own.weights = floats(weights) + start;
      own.targets = floats(targets) + start;
      own.scales = floats(scales) + start;
      own.elements = floats(elements) + start;
      own.row_feedback = floats(of_rows) + group * rows * rows;
      kernels->round_with_feedback(own);
    });
    return 0u;
  });
}

}  // namespace fp8kit::core
