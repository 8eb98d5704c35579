// Draws a board from a live Prometheus.
// Usage: node draw.mjs PROMETHEUS_URL BOARD OUT.png [run=ID] [rank=N] [price=2] [minutes=30] [step=15]
//   [theme=light]
import { browse } from './browser.mjs';

const [prometheus, board, path, ...settings] = process.argv.slice(2);
const pairs = [['board', board], ...settings.map((setting) => setting.split(/=(.*)/, 2))];
await browse(new URLSearchParams(pairs), async (page) => {
  await page.waitForSelector('#board');
  const { height } = await (await page.$('#board')).boundingBox();
  await page.setViewport({ width: 1600, height: Math.ceil(height) });
  await new Promise((drawn) => setTimeout(drawn, 1500));
  await page.screenshot({ path });
}, prometheus);
